//! The loops over elements. They work on bytes, since a packet has neither a type nor an alignment.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DataType, Op};

/// Halves are worked on as `f32`, this many at a time, since whole slices convert with vector
/// instructions.
const BLOCK: usize = 256;

/// The reductions of two values. They compile to selects, not branches, so loops of them vectorise.
trait Arithmetic: Copy {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

macro_rules! arithmetic {
    ($type:ty, |$a:ident, $b:ident| { $($name:ident: $value:expr,)* }) => {
        impl Arithmetic for $type {
            $(
                #[inline(always)]
                fn $name(self, other: Self) -> Self {
                    let ($a, $b) = (self, other);
                    $value
                }
            )*
        }
    };
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        arithmetic!($type, |a, b| {
            sum: a.wrapping_add(b),
            product: a.wrapping_mul(b),
            least: a.min(b),
            greatest: a.max(b),
        });
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        // Which NaN the hardware returns depends on the order of operands, and on the machine. So
        // every NaN is replaced by one. For −0 and +0, the two orders of comparison pick different
        // zeros, and combining their sign bits gives the right one.
        arithmetic!($type, |a, b| {
            sum: if (a + b).is_nan() { Self::NAN } else { a + b },
            product: if (a * b).is_nan() { Self::NAN } else { a * b },
            least: {
                let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
                let least = Self::from_bits(one.to_bits() | other.to_bits());
                if a.is_nan() | b.is_nan() { Self::NAN } else { least }
            },
            greatest: {
                let (one, other) = (if a > b { a } else { b }, if b > a { b } else { a });
                let greatest = Self::from_bits(one.to_bits() & other.to_bits());
                if a.is_nan() | b.is_nan() { Self::NAN } else { greatest }
            },
        });
    )*};
}

integers!(u8, i8, i16, i32, i64);
floats!(f32, f64);

/// Picks the operation outside the loop.
macro_rules! reduce_as {
    ($type:ty, $op:expr, $into:expr, $from:expr) => {{
        let (load, store) = (<$type>::from_ne_bytes, <$type>::to_ne_bytes);
        match $op {
            Op::Product => each($into, $from, |a, b| store(Arithmetic::product(load(a), load(b)))),
            Op::Min => each($into, $from, |a, b| store(load(a).least(load(b)))),
            Op::Max => each($into, $from, |a, b| store(load(a).greatest(load(b)))),
            _ => each($into, $from, |a, b| store(Arithmetic::sum(load(a), load(b)))),
        }
    }};
}

#[inline(always)]
fn each<const A: usize, const B: usize>(
    into: &mut [u8],
    from: &[u8],
    update: impl Fn([u8; A], [u8; B]) -> [u8; A],
) {
    for (ours, &theirs) in into.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *ours = update(*ours, theirs);
    }
}

/// Reduces `from` into `into`, which has the same type, or `f32` for halves. An average is summed.
pub(crate) fn reduce(op: Op, into: (DataType, &mut [u8]), from: (DataType, &[u8])) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    if is_x86_feature_detected!("avx2") {
        /// Without AVX2, making every NaN the same is slower than memory.
        #[target_feature(enable = "avx2")]
        fn with_avx2(op: Op, into: (DataType, &mut [u8]), from: (DataType, &[u8])) {
            reduce_inline(op, into, from);
        }
        // SAFETY: this processor has AVX2.
        return unsafe { with_avx2(op, into, from) };
    }
    reduce_inline(op, into, from);
}

#[inline(always)]
fn reduce_inline(op: Op, into: (DataType, &mut [u8]), from: (DataType, &[u8])) {
    let ((into_type, into), (from_type, from)) = (into, from);
    let truth = |byte| u8::from(byte != 0);
    match (from_type, op) {
        (DataType::Bool, Op::Xor) => each(into, from, |[a], [b]| [a ^ truth(b)]),
        (DataType::Bool, Op::Sum | Op::Max | Op::Or) => each(into, from, |[a], [b]| [a | truth(b)]),
        (DataType::Bool, _) => each(into, from, |[a], [b]| [a & truth(b)]),
        (_, Op::And) => each(into, from, |[a], [b]| [a & b]),
        (_, Op::Or) => each(into, from, |[a], [b]| [a | b]),
        (_, Op::Xor) => each(into, from, |[a], [b]| [a ^ b]),
        (DataType::U8, _) => reduce_as!(u8, op, into, from),
        (DataType::I8, _) => reduce_as!(i8, op, into, from),
        (DataType::I16, _) => reduce_as!(i16, op, into, from),
        (DataType::I32, _) => reduce_as!(i32, op, into, from),
        (DataType::I64, _) => reduce_as!(i64, op, into, from),
        (DataType::F32, _) => reduce_as!(f32, op, into, from),
        (DataType::F64, _) => reduce_as!(f64, op, into, from),
        (DataType::F16 | DataType::Bf16, _) => {
            reduce_halves(op, (into_type, into), (from_type, from))
        }
    }
}

fn reduce_halves(
    op: Op,
    (into_type, into): (DataType, &mut [u8]),
    (half, from): (DataType, &[u8]),
) {
    const WIDE: DataType = DataType::F32;
    let (mut ours, mut theirs) = ([0; 4 * BLOCK], [0; 4 * BLOCK]);
    for (into, from) in into.chunks_mut(BLOCK * into_type.size()).zip(from.chunks(2 * BLOCK)) {
        let (ours, theirs) = (&mut ours[..2 * from.len()], &mut theirs[..2 * from.len()]);
        copy((WIDE, theirs), (half, from));
        if into_type == WIDE {
            reduce(op, (WIDE, into), (WIDE, theirs));
        } else {
            copy((WIDE, ours), (half, into));
            reduce(op, (WIDE, ours), (WIDE, theirs));
            copy((half, into), (WIDE, ours));
        }
    }
}

/// Copies elements, between halves and `f32` if the types differ.
pub(crate) fn copy((into_type, into): (DataType, &mut [u8]), (from_type, from): (DataType, &[u8])) {
    match (into_type, from_type) {
        (DataType::F32, DataType::F16) => widen(into, from, f16::from_ne_bytes),
        (DataType::F32, DataType::Bf16) => widen(into, from, bf16::from_ne_bytes),
        (DataType::F16, DataType::F32) => narrow(into, from, f16::to_ne_bytes),
        (DataType::Bf16, DataType::F32) => narrow(into, from, bf16::to_ne_bytes),
        // No other byte may ever be in a `bool`, whatever a peer sends.
        (DataType::Bool, _) => each(into, from, |[_], [byte]| [u8::from(byte != 0)]),
        _ => into.copy_from_slice(from),
    }
}

fn widen<H: Copy + Default>(into: &mut [u8], from: &[u8], load: impl Fn([u8; 2]) -> H)
where
    [H]: HalfFloatSliceExt,
{
    let (mut halves, mut floats) = ([H::default(); BLOCK], [0.0; BLOCK]);
    for (into, from) in
        into.as_chunks_mut().0.chunks_mut(BLOCK).zip(from.as_chunks().0.chunks(BLOCK))
    {
        halves.iter_mut().zip(from).for_each(|(half, &bytes)| *half = load(bytes));
        halves[..from.len()].convert_to_f32_slice(&mut floats[..from.len()]);
        into.iter_mut().zip(&floats).for_each(|(bytes, float)| *bytes = float.to_ne_bytes());
    }
}

fn narrow<H: Copy + Default>(into: &mut [u8], from: &[u8], store: impl Fn(H) -> [u8; 2])
where
    [H]: HalfFloatSliceExt,
{
    let (mut halves, mut floats) = ([H::default(); BLOCK], [0.0; BLOCK]);
    for (into, from) in
        into.as_chunks_mut().0.chunks_mut(BLOCK).zip(from.as_chunks().0.chunks(BLOCK))
    {
        floats.iter_mut().zip(from).for_each(|(float, &bytes)| *float = f32::from_ne_bytes(bytes));
        halves[..from.len()].convert_from_f32_slice(&floats[..from.len()]);
        into.iter_mut().zip(&halves).for_each(|(bytes, &half)| *bytes = store(half));
    }
}

/// Turns sums over `ranks` into averages. Halves are summed as `f32`, and so never come here.
pub(crate) fn divide((data_type, sums): (DataType, &mut [u8]), ranks: usize) {
    macro_rules! divide_as {
        ($type:ty, $wide:ty) => {
            for sum in sums.as_chunks_mut().0 {
                let average = <$wide>::from(<$type>::from_ne_bytes(*sum)) / ranks as $wide;
                *sum = (average as $type).to_ne_bytes();
            }
        };
    }
    match data_type {
        DataType::U8 => divide_as!(u8, i32),
        DataType::I8 => divide_as!(i8, i32),
        DataType::I16 => divide_as!(i16, i32),
        DataType::I32 => divide_as!(i32, i32),
        DataType::I64 => divide_as!(i64, i64),
        DataType::F32 => divide_as!(f32, f32),
        DataType::F64 => divide_as!(f64, f64),
        DataType::F16 | DataType::Bf16 | DataType::Bool => {
            unreachable!("no plan divides {data_type}")
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const OPS: [Op; 4] = [Op::Sum, Op::Product, Op::Min, Op::Max];

    fn reduced(data_type: DataType, op: Op, a: &[u8], b: &[u8]) -> Vec<u8> {
        let mut result = a.to_vec();
        reduce(op, (data_type, &mut result), (data_type, b));
        result
    }

    fn check_special_values<const N: usize>(data_type: DataType, from: impl Fn(f32) -> [u8; N]) {
        let (nan, odd_nan, inf) = (f32::NAN, f32::from_bits(0xffe1_2345), f32::INFINITY);
        for (a, b, results) in [
            (-1.5, 2.0, [0.5, -3.0, -1.5, 2.0]),
            (0.0, -0.0, [0.0, -0.0, -0.0, 0.0]),
            (odd_nan, 1.0, [nan; 4]),
            (odd_nan, nan, [nan; 4]),
            (inf, -inf, [nan, -inf, -inf, inf]),
            (inf, 0.0, [inf, nan, 0.0, inf]),
        ] {
            for (op, result) in OPS.into_iter().zip(results) {
                // Long enough for the vector loop and its scalar tail.
                let [a, b, result] = [a, b, result].map(|value| from(value).repeat(301));
                assert_eq!(reduced(data_type, op, &a, &b), result, "{op} of {data_type}");
                assert_eq!(reduced(data_type, op, &b, &a), result, "{op} of {data_type}");
            }
        }
    }

    #[test]
    fn nans_and_zeros_have_one_result() {
        check_special_values(DataType::F32, f32::to_ne_bytes);
        check_special_values(DataType::F64, |value| f64::from(value).to_ne_bytes());
        check_special_values(DataType::F16, |value| f16::from_f32(value).to_ne_bytes());
        check_special_values(DataType::Bf16, |value| bf16::from_f32(value).to_ne_bytes());
    }

    #[test]
    fn integers_wrap() {
        let [most, one, least] = [i32::MAX, 1, i32::MIN].map(i32::to_ne_bytes);
        assert_eq!(reduced(DataType::I32, Op::Sum, &most, &one), least);
        let [most, two, product] = [i64::MAX, 2, -2].map(i64::to_ne_bytes);
        assert_eq!(reduced(DataType::I64, Op::Product, &most, &two), product);
    }

    #[test]
    fn a_bool_is_only_ever_zero_or_one() {
        let mut bools = [0; 2];
        copy((DataType::Bool, &mut bools), (DataType::Bool, &[7, 0]));
        assert_eq!(bools, [1, 0]);
        for (op, result) in [(Op::Or, [1, 1]), (Op::And, [1, 0]), (Op::Xor, [0, 1])] {
            assert_eq!(reduced(DataType::Bool, op, &bools, &[2, 255]), result, "{op}");
        }
    }

    proptest! {
        #[test]
        fn halves_commute_and_round_as_their_own_arithmetic(a: u16, b: u16) {
            let (a, b) = (f16::from_bits(a), f16::from_bits(b));
            let of = |op, a: f16, b: f16| reduced(DataType::F16, op, &a.to_ne_bytes(), &b.to_ne_bytes());
            for (op, result) in OPS.into_iter().zip([a + b, a * b, a.min(b), a.max(b)]) {
                prop_assert_eq!(of(op, a, b), of(op, b, a));
                if !(a.is_nan() || b.is_nan() || result.is_nan() || a == b) {
                    prop_assert_eq!(of(op, a, b), result.to_ne_bytes());
                }
            }
        }
    }
}
