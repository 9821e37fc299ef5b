//! Python's types of items, as the elements that carry them.

use metaroce_collectives::{DataType, Op};
use pyo3::prelude::*;

use crate::error::usage;

/// The reductions that give the right items when they are done on elements.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reductions {
    /// All that the elements have.
    Native,
    /// Unsigned items on signed elements: those that do not compare or divide.
    Wrapping,
    /// Complex items on their parts.
    Linear,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Item {
    /// As NumPy and torch have it.
    pub name: &'static str,
    pub bytes: usize,
    pub element: DataType,
    pub element_bytes: usize,
    reductions: Reductions,
}

const fn item(name: &'static str, element: (DataType, usize), reductions: Reductions) -> Item {
    let (element, element_bytes) = element;
    let parts = if matches!(reductions, Reductions::Linear) { 2 } else { 1 };
    Item { name, bytes: parts * element_bytes, element, element_bytes, reductions }
}

const ITEMS: [Item; 16] = {
    use DataType::{Bf16, Bool, F16, F32, F64, I8, I16, I32, I64, U8};
    use Reductions::{Linear, Native, Wrapping};
    [
        item("float32", (F32, 4), Native),
        item("float64", (F64, 8), Native),
        item("float16", (F16, 2), Native),
        item("bfloat16", (Bf16, 2), Native),
        item("int64", (I64, 8), Native),
        item("int32", (I32, 4), Native),
        item("int16", (I16, 2), Native),
        item("int8", (I8, 1), Native),
        item("uint8", (U8, 1), Native),
        item("bool", (Bool, 1), Native),
        item("uint64", (I64, 8), Wrapping),
        item("uint32", (I32, 4), Wrapping),
        item("uint16", (I16, 2), Wrapping),
        item("complex128", (F64, 8), Linear),
        item("complex64", (F32, 4), Linear),
        item("complex32", (F16, 2), Linear),
    ]
};

const OPS: [Op; 8] =
    [Op::Sum, Op::Average, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
const OP_NAMES: [&str; 8] = ["sum", "average", "product", "min", "max", "and", "or", "xor"];

impl Item {
    /// A type that is not known travels as its bytes.
    pub(crate) fn named(name: &str, bytes: usize) -> Self {
        let known = ITEMS.into_iter().find(|item| item.name == name && item.bytes == bytes);
        known.unwrap_or(Self { bytes, ..item("opaque items", (DataType::U8, 1), Reductions::None) })
    }

    /// `format` is that of Python's buffers.
    pub(crate) fn of_format(format: &str, bytes: usize) -> PyResult<Self> {
        // The names of a record's fields are between colons.
        if format.split(':').step_by(2).any(|codes| codes.contains('O')) {
            return Err(usage("a buffer of Python objects cannot be sent"));
        }
        let own_order = if cfg!(target_endian = "little") { '<' } else { '>' };
        let family = match format.trim_start_matches(['@', '=', own_order]) {
            "?" => return Ok(Self::named("bool", bytes)),
            "b" | "h" | "i" | "l" | "q" | "n" => "int",
            "B" | "H" | "I" | "L" | "Q" | "N" | "c" => "uint",
            "e" | "f" | "d" => "float",
            "Zf" | "Zd" => "complex",
            _ => "",
        };
        Ok(Self::named(&format!("{family}{}", 8 * bytes), bytes))
    }

    /// The elements in one item.
    pub(crate) fn elements(self) -> usize {
        self.bytes / self.element_bytes
    }

    /// The reduction called `name`, if these items have it.
    pub(crate) fn op(self, name: &str) -> PyResult<Op> {
        let Some(at) = OP_NAMES.iter().position(|known| *known == name) else {
            return Err(usage(format!("the reduction {name:?} is none of {OP_NAMES:?}")));
        };
        match (self.reductions, OPS[at]) {
            (Reductions::Native, op)
            | (Reductions::Linear, op @ (Op::Sum | Op::Average))
            | (Reductions::Wrapping, op @ (Op::Sum | Op::Product | Op::And | Op::Or | Op::Xor)) => {
                Ok(op)
            }
            _ => Err(usage(format!("{} cannot be reduced by {name:?}", self.name))),
        }
    }
}

/// Evaluates `$body` with `$T` as the type of the elements of `$item`.
macro_rules! with_element {
    ($item:expr, |$T:ident| $body:expr) => {
        with_element!($item, $T, $body, F32: f32, F64: f64, F16: metaroce_collectives::f16,
            Bf16: metaroce_collectives::bf16, I64: i64, I32: i32, I16: i16, I8: i8, U8: u8, Bool: bool)
    };
    ($item:expr, $T:ident, $body:expr, $($name:ident: $type:ty),*) => {
        match $item.element {
            $(metaroce_collectives::DataType::$name => {
                type $T = $type;
                $body
            })*
            other => unreachable!("no item is carried as {other}"),
        }
    };
}

pub(crate) use with_element;
