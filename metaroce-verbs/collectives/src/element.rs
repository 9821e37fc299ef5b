//! The types of elements, and the ways to reduce them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{bf16, f16};

/// How the elements of all ranks become one.
///
/// Integers wrap. For floats, any NaN gives the type's `NAN`, also in `Min` and `Max`, where
/// −0 is less than +0. So the order of two operands never shows in the bits of their result.
/// For `bool`, `Sum` and `Max` are `Or`, and `Product` and `Min` are `And`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Their sum over the number of ranks, which for integers rounds towards zero. Not for `bool`.
    Average,
    /// The bits that all have. Not for floats.
    And,
    /// The bits that any has. Not for floats.
    Or,
    /// The bits that an odd number have. Not for floats.
    Xor,
}

impl Op {
    pub(crate) fn suits(self, data_type: DataType) -> bool {
        use DataType::{Bf16, Bool, F16, F32, F64};
        match self {
            Self::And | Self::Or | Self::Xor => !matches!(data_type, F16 | Bf16 | F32 | F64),
            Self::Average => data_type != Bool,
            Self::Sum | Self::Product | Self::Min | Self::Max => true,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["sum", "product", "min", "max", "average", "and", "or", "xor"][*self as usize])
    }
}

/// The name of an [`Element`] type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DataType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`, which is also how any bytes travel.
    U8,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `bool`.
    Bool,
}

impl DataType {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            ["f16", "bf16", "f32", "f64", "i32", "i64", "u8", "i8", "i16", "bool"][*self as usize],
        )
    }
}

/// A type that collectives carry: `f32`, `f64`, [`f16`](struct@crate::f16),
/// [`bf16`](crate::bf16), `u8`, `i8`, `i16`, `i32`, `i64` or `bool`.
pub trait Element: Copy + Default + PartialEq + Send + Sync + Kernels {
    /// Its name.
    const TYPE: DataType;
}

/// The types that the kernels know, as bytes with no padding. Other crates cannot name it, which
/// seals [`Element`].
pub trait Kernels {}

macro_rules! elements {
    ($($type:ty: $name:ident),*) => {$(
        impl Kernels for $type {}

        impl Element for $type {
            const TYPE: DataType = DataType::$name;
        }
    )*};
}

elements!(f16: F16, bf16: Bf16, f32: F32, f64: F64);
elements!(u8: U8, i8: I8, i16: I16, i32: I32, i64: I64, bool: Bool);
