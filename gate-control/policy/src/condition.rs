//! Compiles a CEL expression. The interpreter has no bound on its work, so this pass inserts calls
//! that charge for it (see `evaluation`). It also refuses names that could never resolve.

use std::{mem, panic};

use cel::IdedExpr;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators};
use cel::parser::PrattParser;
use model::limits::{CONDITION_BYTES, CONDITION_DEPTH};
use model::problem::{Result, refuse};

use super::patterns::{Patterns, reads_alike_in_both_syntaxes};
use super::strictness::CHECKS;

// The calls that this pass inserts. No condition can spell their names.
pub(super) const READ: &str = "@read";
pub(super) const LOOP: &str = "@loop";
pub(super) const MATCHES: &str = "@matches";

/// Ours, and no part of CEL.
pub(super) const COMMANDS: &str = "commands";

pub(super) const BYTES_PER_STEP: usize = 128;

const ACTION_FIELDS: &[&str] = &["tool", "arguments", "plan_version", "effect", "environment"];
const GRANT_FIELDS: &[&str] = &["name", "owner", "purpose", "models", "labels"];
const TYPES: &[&str] =
    &["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const FUNCTIONS: &[&str] = &[
    "bool",
    "bytes",
    COMMANDS,
    "contains",
    "double",
    "dyn",
    "endsWith",
    "int",
    "size",
    "startsWith",
    "string",
    "type",
    "uint",
];

#[derive(Debug)]
pub(super) struct Condition {
    pub(super) line: usize,
    source: String,
    pub(super) expression: IdedExpr,
    /// The steps of one pass over the expression, apart from what it reads and its loops.
    pub(super) steps: usize,
    /// Whether it uses anything that meant something else in [`Language::FIRST`](super::Language).
    pub(super) has_changed_meaning: bool,
}

impl Condition {
    pub(super) fn compile(source: &str, line: usize, patterns: &mut Patterns) -> Result<Self> {
        CONDITION_BYTES.check("a condition", source.len())?;
        let depth = CONDITION_DEPTH.max.try_into().unwrap_or(u16::MAX);
        let parse = || PrattParser::new().max_recursion_depth(depth).parse(source);
        let mut expression = match panic::catch_unwind(parse) {
            Ok(Ok(expression)) => expression,
            Ok(Err(ref failure)) if let Some(error) = failure.errors.first() => {
                let column = error.pos.1;
                refuse!(Invalid, "the condition is not CEL, at its column {column}: {}", error.msg)
            }
            _ => refuse!(Invalid, "the condition is not CEL"),
        };
        let mut pass = Pass { patterns, bound: Vec::new(), has_changed_meaning: false };
        let steps = pass.visit(&mut expression, 1)?;
        let has_changed_meaning = pass.has_changed_meaning;
        Ok(Self { line, source: source.to_owned(), expression, steps, has_changed_meaning })
    }
}

/// Wherever in its file each stands.
impl PartialEq for Condition {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

struct Pass<'a> {
    patterns: &'a mut Patterns,
    /// The variables of the loops around the node being visited.
    bound: Vec<String>,
    has_changed_meaning: bool,
}

impl Pass<'_> {
    /// Returns the steps that one evaluation of the node takes, apart from those it charges itself.
    fn visit(&mut self, node: &mut IdedExpr, depth: usize) -> Result<usize> {
        CONDITION_DEPTH.check("the depth of a condition", depth)?;
        if let Some(path) = path_of(&node.expr) {
            let steps = path.iter().map(|name| steps_of(name.len())).sum();
            CONDITION_DEPTH.check("the depth of a condition", depth + path.len())?;
            // A loop's accumulator holds only what was charged for on its way in.
            if !path[0].starts_with('@') {
                self.check_path(&path)?;
                *node = call(READ, vec![mem::take(node)]);
            }
            return Ok(steps);
        }
        self.has_changed_meaning |= has_changed_meaning(&node.expr);
        let mut own_steps = 1;
        let children: Vec<&mut IdedExpr> = match &mut node.expr {
            Expr::Literal(LiteralValue::String(text)) => return Ok(steps_of(text.inner().len())),
            Expr::Literal(LiteralValue::Bytes(bytes)) => return Ok(steps_of(bytes.inner().len())),
            Expr::Literal(_) => return Ok(1),
            Expr::Select(select) => {
                own_steps = steps_of(select.field.len());
                vec![&mut select.operand]
            }
            Expr::List(list) => list.elements.iter_mut().collect(),
            Expr::Map(map) => (map.entries.iter_mut())
                .flat_map(|entry| match &mut entry.expr {
                    EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
                    EntryExpr::StructField(field) => vec![&mut field.value],
                })
                .collect(),
            Expr::Call(call) => {
                self.check_call(call)?;
                call.target.as_deref_mut().into_iter().chain(&mut call.args).collect()
            }
            Expr::Comprehension(each) => {
                self.bound.push(each.iter_var.clone());
                let round = self.visit(&mut each.loop_cond, depth + 1)?
                    + self.visit(&mut each.loop_step, depth + 1)?;
                self.bound.pop();
                let steps = self.visit(&mut each.iter_range, depth + 1)?;
                let round = Expr::Literal(LiteralValue::UInt((round as u64).into()));
                let round = IdedExpr { id: 0, expr: round };
                each.iter_range = call(LOOP, vec![mem::take(&mut each.iter_range), round]);
                return Ok(steps + 1);
            }
            Expr::Ident(_) | Expr::Struct(_) | Expr::Unspecified => {
                refuse!(Invalid, "a condition cannot build a message; use a map")
            }
        };
        let steps = children.into_iter().map(|child| self.visit(child, depth + 1));
        let steps = steps.sum::<Result<usize>>()?;
        add_operand_check(&mut node.expr);
        Ok(own_steps + steps)
    }

    fn check_path(&self, path: &[&str]) -> Result<()> {
        let fields = match path[0] {
            name if self.bound.iter().any(|bound| bound == name) => return Ok(()),
            name if TYPES.contains(&name) && path.len() == 1 => return Ok(()),
            "action" => ACTION_FIELDS,
            "grant" => GRANT_FIELDS,
            name => refuse!(Invalid, "`{name}` is unknown; a condition sees `action` and `grant`"),
        };
        match path {
            [name, field, ..] if !fields.contains(field) => {
                refuse!(Invalid, "`{name}` has no `{field}`; it has {}", fields.join(", "))
            }
            _ => Ok(()),
        }
    }

    fn check_call(&mut self, call: &mut CallExpr) -> Result<()> {
        let name = call.func_name.as_str();
        if name == "matches" {
            call.args.splice(..0, call.target.take().map(|target| *target));
            let Some(pattern) = call.args.get(1).and_then(text_of).filter(|_| call.args.len() == 2)
            else {
                refuse!(Invalid, "`matches` takes one pattern, written out as a string");
            };
            self.patterns.add(pattern)?;
            call.func_name = MATCHES.into();
        } else if name == COMMANDS && (call.target.is_some() || call.args.len() != 1) {
            refuse!(
                Invalid,
                "`commands` takes one string, as in commands(action.arguments.command)"
            );
        } else if !FUNCTIONS.contains(&name) && !is_operator(name) {
            let known = FUNCTIONS.join(", ");
            refuse!(Invalid, "there is no function `{name}`; there are matches, {known}");
        }
        Ok(())
    }
}

fn add_operand_check(expr: &mut Expr) {
    // A macro's own step is sound, and the interpreter runs it faster if it is left as it is.
    if let Expr::Call(outer) = expr
        && !outer.args.first().is_some_and(is_accumulator)
        && let Some(check) = CHECKS.iter().find(|check| check.function == outer.func_name)
        && let Some(operand) = outer.args.last_mut()
    {
        match &mut operand.expr {
            // A check charges as a read does, and one call takes less stack than two.
            Expr::Call(read) if read.func_name == READ => read.func_name = check.name.into(),
            _ => *operand = call(check.name, vec![mem::take(operand)]),
        }
    }
}

/// In the first language a whole JSON number was an `int`, a pattern had the regex crate's syntax,
/// and no operand was checked. So this names what is known to be the same, and doubts the rest.
fn has_changed_meaning(expr: &Expr) -> bool {
    use operators::*;
    /// These treat `5` and `5.0` alike, and give nothing that would tell them apart.
    #[rustfmt::skip]
    const UNCHANGED: &[&str] = &[
        CONDITIONAL, LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT, NOT_STRICTLY_FALSE, EQUALS, NOT_EQUALS,
        LESS, LESS_EQUALS, GREATER, GREATER_EQUALS, IN, INDEX, NEGATE,
        "bool", "bytes", "contains", "dyn", "endsWith", "int", "size", "startsWith",
    ];
    match expr {
        Expr::Call(CallExpr { func_name, args, .. }) => match func_name.as_str() {
            "matches" => !args.last().and_then(text_of).is_some_and(reads_alike_in_both_syntaxes),
            ADD => !args.iter().any(|it| is_accumulator(it) || text_of(it).is_some()),
            name => !UNCHANGED.contains(&name),
        },
        // A double cannot be a key.
        Expr::Map(map) => map.entries.iter().any(|entry| match &entry.expr {
            EntryExpr::MapEntry(entry) => !matches!(entry.key.expr, Expr::Literal(_)),
            EntryExpr::StructField(_) => true,
        }),
        _ => false,
    }
}

fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name.starts_with('@'))
}

fn text_of(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

/// The parser spells operators so that no identifier can: `_==_`, `!_`, `@in`.
fn is_operator(name: &str) -> bool {
    name.contains(|c: char| c != '_' && c.is_ascii_punctuation())
}

/// A variable and the fields selected from it, as in `action.arguments.path` or `has(grant.purpose)`.
fn path_of(expr: &Expr) -> Option<Vec<&str>> {
    let (mut path, mut expr) = (Vec::new(), expr);
    while let Expr::Select(select) = expr {
        path.push(select.field.as_str());
        expr = &select.operand.expr;
    }
    let Expr::Ident(variable) = expr else { return None };
    path.push(variable);
    path.reverse();
    Some(path)
}

fn steps_of(bytes: usize) -> usize {
    1 + bytes / BYTES_PER_STEP
}

fn call(function: &str, args: Vec<IdedExpr>) -> IdedExpr {
    let call = CallExpr { func_name: function.into(), target: None, args };
    IdedExpr { id: 0, expr: Expr::Call(call) }
}
