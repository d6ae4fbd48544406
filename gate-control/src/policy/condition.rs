//! Compiles a CEL expression. The interpreter has no bound on its work, so this pass inserts calls
//! that charge for it (see `evaluation`). It also refuses names that could never resolve.

use std::collections::BTreeMap;
use std::{mem, panic};

use cel::IdedExpr;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue};
use cel::parser::PrattParser;
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, WhichCaptures};

use super::evaluation::{BYTES_PER_STEP, LOOP, MATCHES, READ};
use crate::limits::{CONDITION_BYTES, CONDITION_DEPTH, PATTERN_BYTES};
use crate::problem::{Result, refuse};

const ACTION_FIELDS: &[&str] = &["tool", "arguments", "plan_version", "effect", "environment"];
const GRANT_FIELDS: &[&str] = &["name", "owner", "purpose", "models", "labels"];
const TYPES: &[&str] =
    &["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const FUNCTIONS: &[&str] = &[
    "bool",
    "bytes",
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
    pub(super) expression: IdedExpr,
    /// The steps of one pass over the expression, apart from what it reads and its loops.
    pub(super) steps: usize,
}

/// A policy's regular expressions. This engine's time is at most its states times the text's length.
#[derive(Debug, Default)]
pub(super) struct Patterns {
    pub(super) by_source: BTreeMap<String, PikeVM>,
    bytes: usize,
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
        let steps = Pass { patterns, bound: Vec::new() }.visit(&mut expression, 1)?;
        Ok(Self { line, expression, steps })
    }
}

impl Patterns {
    fn add(&mut self, source: &str) -> Result<()> {
        if self.by_source.contains_key(source) {
            return Ok(());
        }
        let room = PATTERN_BYTES.count().saturating_sub(self.bytes);
        let config = thompson::Config::new()
            .nfa_size_limit(Some(room))
            .which_captures(WhichCaptures::Implicit);
        match PikeVM::builder().thompson(config).build(source) {
            Ok(pattern) => {
                self.bytes += pattern.get_nfa().memory_usage();
                self.by_source.insert(source.to_owned(), pattern);
                Ok(())
            }
            Err(error) if error.size_limit().is_some() => {
                Err(PATTERN_BYTES.exceeded("the compiled size of the policy's patterns"))
            }
            Err(error) => {
                let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
                let cause = cause.rsplit("error: ").next().unwrap_or_default();
                refuse!(Invalid, "{source:?} is not a regular expression: {cause}")
            }
        }
    }
}

struct Pass<'a> {
    patterns: &'a mut Patterns,
    /// The variables of the loops around the node being visited.
    bound: Vec<String>,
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
        children.into_iter().try_fold(own_steps, |sum, it| Ok(sum + self.visit(it, depth + 1)?))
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
            let [_, IdedExpr { expr: Expr::Literal(LiteralValue::String(pattern)), .. }] =
                &call.args[..]
            else {
                refuse!(Invalid, "`matches` takes one pattern, written out as a string");
            };
            self.patterns.add(pattern.inner())?;
            call.func_name = MATCHES.into();
        } else if !FUNCTIONS.contains(&name) && !is_operator(name) {
            let known = FUNCTIONS.join(", ");
            refuse!(Invalid, "there is no function `{name}`; there are matches, {known}");
        }
        Ok(())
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
