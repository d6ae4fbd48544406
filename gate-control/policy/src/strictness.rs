//! Checks on operands, for the places where the interpreter answers and CEL does not.
//!
//! Each only turns an answer into an error. No operator or macro makes `true` of an error unless it
//! would of any value, so a check can only make an action ask.

use cel::common::ast::operators;
use cel::common::types::{CelDouble, CelMap, CelString};
use cel::common::value::Val;

pub(super) struct Check {
    /// The function whose last operand it checks.
    pub(super) function: &'static str,
    /// No condition can spell this name.
    pub(super) name: &'static str,
    pub(super) refuses: fn(&(dyn Val + '_)) -> bool,
}

pub(super) const CHECKS: &[Check] = &[
    // The interpreter would append a map's keys to a list, in the order of their hashes.
    Check {
        function: operators::ADD,
        name: "@check_addend",
        refuses: |operand| operand.downcast_ref::<CelMap>().is_some(),
    },
    // Outside this range, CEL's implementations disagree on whether to write an exponent.
    Check {
        function: "string",
        name: "@check_string",
        refuses: |operand| {
            let size = operand.downcast_ref::<CelDouble>().map(|number| number.inner().abs());
            size.is_some_and(|size| size != 0.0 && !(1e-4..1e6).contains(&size))
        },
    },
    // Text that is out of range is an error, not an infinity.
    Check {
        function: "double",
        name: "@check_double",
        refuses: |operand| {
            operand.downcast_ref::<CelString>().is_some_and(|text| {
                text.parse().is_ok_and(|number: f64| !number.is_finite())
                    && !matches!(text.inner(), "NaN" | "Infinity" | "-Infinity")
            })
        },
    },
    Check {
        function: "uint",
        name: "@check_uint",
        refuses: |operand| {
            operand.downcast_ref::<CelString>().is_some_and(|it| it.starts_with('+'))
        },
    },
];
