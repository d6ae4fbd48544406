//! The bodies of the fuzz targets. Each `run` panics if its input breaks an invariant.

pub mod api;
pub mod c_calls;
pub mod gate_state;
pub mod gates;
pub mod import;
pub mod parsers;
mod rig;

use arbitrary::{Arbitrary, Unstructured};

/// Steps until the input ends. A `Vec` would stop at random, and so stay short.
#[derive(Debug)]
pub struct Script<T>(Vec<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Script<T> {
    fn arbitrary(input: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        let steps = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary()));
        steps.collect::<Result<_, _>>().map(Self)
    }
}

/// A number below `N`, from one byte.
#[derive(Clone, Copy, Debug)]
pub struct Below<const N: u8>(u8);

impl<const N: u8> Below<N> {
    fn index(self) -> usize {
        self.0.into()
    }
}

impl<const N: u8> Arbitrary<'_> for Below<N> {
    fn arbitrary(input: &mut Unstructured<'_>) -> arbitrary::Result<Self> {
        Ok(Self(u8::arbitrary(input)? % N))
    }
}

/// Mostly small, since those interact, and otherwise near a limit or anything at all.
#[derive(Clone, Copy, Debug)]
pub struct Number(u64);

impl Arbitrary<'_> for Number {
    fn arbitrary(input: &mut Unstructured<'_>) -> arbitrary::Result<Self> {
        Ok(Self(match u8::arbitrary(input)? {
            small @ ..232 => small.into(),
            232..240 => u16::arbitrary(input)?.into(),
            near @ 240..248 => gate_core::protocol::MAX_TOKENS - 244 + u64::from(near),
            near @ 248..252 => u64::MAX - u64::from(near - 248),
            252.. => input.arbitrary()?,
        }))
    }
}

/// Mostly `None`, so that a script gets deep before something goes wrong.
#[derive(Clone, Copy, Debug)]
pub struct Rarely<T>(Option<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Rarely<T> {
    fn arbitrary(input: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        (u8::arbitrary(input)? >= 224).then(|| input.arbitrary()).transpose().map(Self)
    }
}

/// One of `items`, if there are any.
fn pick<T>(items: &mut [T], number: u8) -> Option<&mut T> {
    items.get_mut(usize::from(number).checked_rem(items.len())?)
}
