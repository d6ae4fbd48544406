//! Runs conditions under one allowance of steps. It counts work, never time, so every replica
//! reaches the same ruling.
//!
//! An operator's work is in proportion to its operands. So it is enough to charge each read of a
//! variable by its size, each loop by its rounds, and each match by its pattern and text.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use cel::common::types::{CelBool, CelBytes, CelList, CelMap, CelString, CelUInt};
use cel::common::value::{CowVal, Val};
use cel::{Context, Env, ExecutionError, FunctionContext, Value};
use model::api::Facts;
use model::json;
use model::limits::RULING_STEPS;
use serde_json::Value as Json;

use super::condition::{BYTES_PER_STEP, COMMANDS, Condition, LOOP, MATCHES, READ};
use super::patterns::Patterns;
use super::shell;
use super::strictness::CHECKS;

const PATTERN_MOVES_PER_STEP: usize = 16;
const STEPS_PER_COMMAND_BYTE: usize = 4;

static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// The interpreter's own errors quote values, which may be secrets. These do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Failure {
    #[error("reads a field that is absent")]
    Absent,
    #[error("gives something other than true or false")]
    NotBoolean,
    #[error("takes more than the limit {} ({})", RULING_STEPS.name, RULING_STEPS.max)]
    TooCostly,
    #[error(
        "does arithmetic on a double and an integer; JSON numbers are doubles, so write 2.0 for 2"
    )]
    MixedNumbers,
    #[error("met a shell command that is more than plain words joined by `;`, `&&`, `||` or `|`")]
    NotPlainCommands,
    #[error("fails on these values; check their types")]
    Other,
}

pub(super) struct Evaluation {
    context: Option<Context<'static, 'static>>,
    meter: Arc<Meter>,
}

/// Only one thread uses it. It is atomic because the interpreter's functions must be `Sync`.
struct Meter {
    steps: AtomicUsize,
    patterns: Arc<Patterns>,
}

type Outcome<'a, 'v> = Result<CowVal<'a, 'v>, ExecutionError>;
type Hook = for<'a, 'v> fn(&Meter, &mut Vec<CowVal<'a, 'v>>) -> Outcome<'a, 'v>;
type Function =
    Box<dyn for<'a, 'v> Fn(&mut FunctionContext<'a, 'v>) -> Outcome<'a, 'v> + Send + Sync>;

impl Evaluation {
    pub(super) fn new(facts: Facts, patterns: &Arc<Patterns>) -> Self {
        let meter = Arc::new(Meter { steps: AtomicUsize::new(0), patterns: patterns.clone() });
        let context = panic::catch_unwind(AssertUnwindSafe(|| context(&facts, &meter)));
        Self { context: context.ok().flatten(), meter }
    }

    pub(super) fn holds(&self, condition: &Condition) -> Result<bool, Failure> {
        let context = self.context.as_ref().ok_or(Failure::Other)?;
        let run = || {
            self.meter.charge(condition.steps)?;
            context.resolve(&condition.expression)
        };
        match panic::catch_unwind(AssertUnwindSafe(run)) {
            // `||` swallows errors, so the meter has the last word.
            _ if self.meter.charge(0).is_err() => Err(Failure::TooCostly),
            Ok(Ok(Value::Bool(holds))) => Ok(holds),
            Ok(Ok(_)) => Err(Failure::NotBoolean),
            Ok(Err(ExecutionError::NoSuchKey(_))) => Err(Failure::Absent),
            Ok(Err(ExecutionError::FunctionError { function, .. })) if function == COMMANDS => {
                Err(Failure::NotPlainCommands)
            }
            Ok(Err(
                ExecutionError::UnsupportedBinaryOperator(_, Value::Float(_), Value::Int(_))
                | ExecutionError::UnsupportedBinaryOperator(_, Value::Int(_), Value::Float(_)),
            )) => Err(Failure::MixedNumbers),
            Ok(Err(_)) | Err(_) => Err(Failure::Other),
        }
    }
}

fn context(facts: &Facts, meter: &Arc<Meter>) -> Option<Context<'static, 'static>> {
    let mut context = Context::with_env(STANDARD.clone());
    context.add_variable_from_value("action", to_cel(serde_json::to_value(&facts.action).ok()?));
    context.add_variable_from_value("grant", to_cel(serde_json::to_value(&facts.grant).ok()?));
    let hooks: [(_, Hook); 4] = [
        (READ, Meter::read),
        (LOOP, Meter::enter_loop),
        (MATCHES, Meter::matches),
        (COMMANDS, Meter::commands),
    ];
    for (name, hook) in hooks {
        let meter = meter.clone();
        let function: Function = Box::new(move |call| {
            meter.charge(1)?;
            hook(&meter, &mut call.args)
        });
        context.add_function(name, function).ok()?;
    }
    for check in CHECKS {
        let meter = meter.clone();
        let function: Function = Box::new(move |call| {
            meter.charge(1)?;
            let operand = meter.read(&mut call.args)?;
            if (check.refuses)(operand.as_ref()) { Err(refusal()) } else { Ok(operand) }
        });
        context.add_function(check.name, function).ok()?;
    }
    Some(context)
}

/// A number is a double, as CEL specifies, so actions that share a digest share a ruling. An
/// integer that a double would round stays an integer, as it does in the digest.
fn to_cel(json: Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(truth) => Value::Bool(truth),
        Json::Number(number) if json::is_large(&number) && !number.is_f64() => {
            let unsigned = number.as_u64().map_or(Value::Null, Value::UInt);
            number.as_i64().map_or(unsigned, Value::Int)
        }
        // Adding zero turns -0 into 0, as the digest does.
        Json::Number(number) => number.as_f64().map_or(Value::Null, |it| Value::Float(it + 0.0)),
        Json::String(text) => text.into(),
        Json::Array(items) => Vec::from_iter(items.into_iter().map(to_cel)).into(),
        Json::Object(entries) => {
            let entries = entries.into_iter().map(|(key, value)| (key, to_cel(value)));
            entries.collect::<HashMap<_, _>>().into()
        }
    }
}

impl Meter {
    fn charge(&self, steps: usize) -> Result<(), ExecutionError> {
        let total = self.steps.load(Relaxed).saturating_add(steps);
        self.steps.store(total, Relaxed);
        if total > RULING_STEPS.count() { Err(refusal()) } else { Ok(()) }
    }

    fn read<'a, 'v>(&self, args: &mut Vec<CowVal<'a, 'v>>) -> Outcome<'a, 'v> {
        let value = args.pop().ok_or_else(refusal)?;
        self.charge(weight(value.as_ref()))?;
        Ok(value)
    }

    /// Pays for every round in advance. A map gives its keys in order, where a hash would not.
    fn enter_loop<'a, 'v>(&self, args: &mut Vec<CowVal<'a, 'v>>) -> Outcome<'a, 'v> {
        let (round, mut range) = args.pop().zip(args.pop()).ok_or_else(refusal)?;
        let round = round.downcast_ref::<CelUInt>().ok_or_else(refusal)?;
        let round = usize::try_from(*round.inner()).map_err(|_| refusal())?;
        if let Some(map) = range.downcast_ref::<CelMap>() {
            let mut keys = Vec::from_iter(map.inner().keys());
            keys.sort();
            let keys = Vec::from_iter(keys.into_iter().map(|key| key.inner().clone_as_boxed()));
            range = CowVal::owned(CelList::from(keys));
        }
        let rounds = range.downcast_ref::<CelList>().ok_or_else(refusal)?.inner().len();
        self.charge(rounds.saturating_mul(round))?;
        Ok(range)
    }

    fn matches<'a, 'v>(&self, args: &mut Vec<CowVal<'a, 'v>>) -> Outcome<'a, 'v> {
        let (source, text) = args.pop().zip(args.pop()).ok_or_else(refusal)?;
        let strings = source.downcast_ref::<CelString>().zip(text.downcast_ref::<CelString>());
        let (source, text) = strings.ok_or_else(refusal)?;
        let pattern = self.patterns.get(source.inner()).ok_or_else(refusal)?;
        let moves = pattern.get_nfa().states().len().saturating_mul(text.inner().len() + 1);
        self.charge(moves / PATTERN_MOVES_PER_STEP)?;
        let found = pattern.is_match(&mut pattern.create_cache(), text.inner());
        Ok(CowVal::owned(CelBool::from(found)))
    }

    fn commands<'a, 'v>(&self, args: &mut Vec<CowVal<'a, 'v>>) -> Outcome<'a, 'v> {
        let script = args.pop().ok_or_else(refusal)?;
        let script = script.downcast_ref::<CelString>().ok_or_else(refusal)?.inner();
        self.charge(script.len() * STEPS_PER_COMMAND_BYTE)?;
        let commands =
            shell::commands(script).ok_or_else(|| ExecutionError::function_error(COMMANDS, ""))?;
        let list = |items: Vec<Box<dyn Val>>| CelList::from(items);
        let word = |word: String| Box::new(CelString::from(word)) as Box<dyn Val>;
        let command = |words: Vec<String>| {
            Box::new(list(words.into_iter().map(word).collect())) as Box<dyn Val>
        };
        Ok(CowVal::owned(list(commands.into_iter().map(command).collect())))
    }
}

fn weight(value: &(dyn Val + '_)) -> usize {
    1 + if let Some(text) = value.downcast_ref::<CelString>() {
        text.inner().len() / BYTES_PER_STEP
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        bytes.inner().len() / BYTES_PER_STEP
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| weight(item.as_ref())).sum()
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().map(|(key, value)| weight(key.inner()) + weight(value.as_ref())).sum()
    } else {
        0
    }
}

fn refusal() -> ExecutionError {
    ExecutionError::InternalError(String::new())
}
