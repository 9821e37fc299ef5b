//! What a workload needs of each type of element. The workload computes in `i8`, and converts the
//! results.

use metaroce_collectives::{Element, bf16, f16};

pub(super) trait Value: Element {
    /// The operands of reductions, in rising order. Four of them never overflow an `i8`.
    const OPERANDS: &[i8] = &[-3, -2, -1, 1, 2, 3];
    /// The bits of a random `i8` that make a random element.
    const RANDOM_BITS: i8 = !0;

    fn of(number: i8) -> Self;

    /// `sum` over `ranks`, rounded as the collectives round it.
    fn average(sum: i8, ranks: usize) -> Self {
        Self::of((i64::from(sum) / ranks as i64) as i8)
    }
}

macro_rules! signed {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn of(number: i8) -> Self {
                number.into()
            }
        }
    )*};
}

/// Takes each type with the type that its average is computed in, and the conversion back.
macro_rules! floats {
    ($($type:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Value for $type {
            fn of(number: i8) -> Self {
                number.into()
            }

            fn average(sum: i8, ranks: usize) -> Self {
                $narrow(<$wide>::from(sum) / ranks as $wide)
            }
        }
    )*};
}

signed!(i8, i16, i32, i64);
floats! {
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
    f32: f32, f32::from;
    f64: f64, f64::from;
}

impl Value for u8 {
    const OPERANDS: &[i8] = &[1, 2, 3];

    fn of(number: i8) -> Self {
        number.cast_unsigned()
    }
}

impl Value for bool {
    const OPERANDS: &[i8] = &[0, 1];
    const RANDOM_BITS: i8 = 1;

    fn of(number: i8) -> Self {
        number != 0
    }
}
