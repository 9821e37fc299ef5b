//! Macros that declare what a C header has, so that a test can check it against that header.

/// A function in a table of operations. Null makes the header's inline code say `EOPNOTSUPP`.
pub(crate) type Op = *const ();

/// Declares C structures, whose default is all zeros, and lists their layout in `LAYOUT`.
///
/// A field that starts with `_` stands for members that we never use. `as` gives the C name of a
/// field where that differs.
macro_rules! layout {
    ($($(#[$meta:meta])* struct $name:ident {
        $($field:ident $(as $c_name:literal)?: $type:ty),* $(,)?
    })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types)]
            pub(crate) struct $name {
                $(pub $field: $type),*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only integers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, and the values that they must have.
        #[cfg(test)]
        pub(super) const LAYOUT: &[(&str, usize)] = &[$(
            (concat!("sizeof(struct ", stringify!($name), ")"), size_of::<$name>()),
            $((
                [
                    $(concat!("offsetof(struct ", stringify!($name), ", ", $c_name, ")"),)?
                    concat!("offsetof(struct ", stringify!($name), ", ", stringify!($field), ")"),
                ][0],
                std::mem::offset_of!($name, $field),
            ),)*
        )*];
    };
}
pub(crate) use layout;

/// Declares C constants, and lists them in `CONSTANTS`.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, usize)] =
            &[$($((stringify!($name), $name as usize),)*)*];
    };
}
pub(crate) use constants;
