//! Calling a handler with typed arguments.

use crate::abi::{Address, Fd, Result};
use crate::process::Task;

/// What an argument is, for tracing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A descriptor.
    Fd,
    /// A pointer.
    Address,
    /// An `int`.
    Int,
    /// An `unsigned int`: flags, mostly.
    Unsigned,
    /// A `long`.
    Long,
    /// A `size_t` or an `unsigned long`.
    Size,
}

/// A type that an argument register can be read as. As in Linux, a narrow one ignores the upper half.
pub trait Argument {
    const KIND: Kind;
    fn from_register(register: u64) -> Self;
}

macro_rules! arguments {
    ($($type:ty, $kind:ident, $convert:expr;)*) => {$(
        impl Argument for $type {
            const KIND: Kind = Kind::$kind;

            #[inline(always)]
            fn from_register(register: u64) -> Self {
                $convert(register as _)
            }
        }
    )*};
}

arguments! {
    Fd, Fd, Fd;
    Address, Address, Address;
    i32, Int, core::convert::identity;
    u32, Unsigned, core::convert::identity;
    i64, Long, core::convert::identity;
    u64, Size, core::convert::identity;
    usize, Size, core::convert::identity;
}

/// What a handler may return.
pub trait Value {
    fn into_register(self) -> usize;
}

macro_rules! values {
    ($($type:ty, $convert:expr;)*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn into_register(self) -> usize {
                $convert(self) as usize
            }
        }
    )*};
}

values! {
    (), |()| 0;
    Fd, |Fd(number)| number;
    i32, core::convert::identity;
    u32, core::convert::identity;
    u64, core::convert::identity;
    usize, core::convert::identity;
}

/// A function of a task and up to six [arguments](Argument).
pub trait Handler<Signature> {
    const KINDS: &'static [Kind];
    fn call(self, task: &mut Task) -> Result<usize>;
}

macro_rules! handlers {
    ($(($($type:ident $register:ident),*))*) => {$(
        impl<H, R, $($type: Argument),*> Handler<fn($($type),*) -> R> for H
        where
            H: FnOnce(&mut Task, $($type),*) -> Result<R>,
            R: Value,
        {
            const KINDS: &'static [Kind] = &[$($type::KIND),*];

            #[inline(always)]
            fn call(self, task: &mut Task) -> Result<usize> {
                $(let $register = $type::from_register(task.context.$register);)*
                self(task, $($register),*).map(R::into_register)
            }
        }
    )*};
}

handlers! {
    ()
    (A rdi)
    (A rdi, B rsi)
    (A rdi, B rsi, C rdx)
    (A rdi, B rsi, C rdx, D r10)
    (A rdi, B rsi, C rdx, D r10, E r8)
    (A rdi, B rsi, C rdx, D r10, E r8, F r9)
}

/// The kinds of a handler's arguments.
pub const fn kinds<S, H: Handler<S>>(_: &H) -> &'static [Kind] {
    H::KINDS
}
