//! Makes a template's source safe to compile.
//!
//! minijinja limits how deep brackets and blocks nest. But each link in a chain of operators, filters, attributes or
//! `elif`s is a level of its tree too, which it parses, compiles and drops by recursion.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// Real templates stay under 100.
const MAX_LEVELS: usize = 500;

/// Returns the source to compile, or what is wrong with it.
pub(super) fn check(source: &str, syntax: &SyntaxConfig) -> Result<String, String> {
    let mut levels = Levels::default();
    let mut safe = String::new();
    let mut copied = 0;
    let mut previous = Token::BlockEnd;
    // The parser stops at the same error, and reports it.
    for (token, span) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        if levels.take(&previous, &token) > MAX_LEVELS {
            return Err(format!("line {} nests or chains more than {MAX_LEVELS} operations", span.start_line));
        }
        if let Some(replacement) = replacement(&previous, &token) {
            safe.extend([&source[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok(safe + &source[copied..])
}

/// Text with the same meaning as `token`, if that would escape the limits of a render.
fn replacement(previous: &Token, token: &Token) -> Option<&'static str> {
    match (previous, token) {
        (Token::ParenOpen | Token::Comma, Token::Mul) => None,
        // The compiler works out a product of constants, such as a repeated list, and prints it whatever its size.
        (_, Token::Mul) => Some("* (1 if 1) *"),
        // The interpreter never takes the result of a `do` off its stack.
        (Token::BlockStart, Token::Ident("do")) => Some("set __discarded = "),
        _ => None,
    }
}

/// An upper bound on the depth of the tree so far.
#[derive(Default)]
struct Levels {
    /// For each open `if`, the `elif`s so far in it and around it.
    branches: Vec<usize>,
    /// The innermost open bracket or tag, and those around it.
    group: Group,
    outer_groups: Vec<Group>,
}

#[derive(Default)]
struct Group {
    /// The levels around it.
    above: usize,
    /// The operators of the item since the last comma, and the depth of the deepest bracket in that item.
    chain: usize,
    below: usize,
    /// The depth of the deepest item before that.
    earlier: usize,
}

impl Group {
    fn depth(&self) -> usize {
        self.earlier.max(self.chain + self.below)
    }
}

impl Levels {
    /// Takes the next token, and returns the depth there.
    fn take(&mut self, previous: &Token, token: &Token) -> usize {
        use Token::*;
        let branches = self.branches.last().copied().unwrap_or(0);
        let group = &mut self.group;
        match (previous, token) {
            (BlockStart, Ident("if")) => self.branches.push(branches),
            (BlockStart, Ident("elif")) => self.branches.last_mut().into_iter().for_each(|count| *count += 1),
            (BlockStart, Ident("endif")) => drop(self.branches.pop()),
            (_, BlockStart | VariableStart) => {
                self.outer_groups.clear();
                *group = Group { above: branches, ..Group::default() };
            }
            (_, ParenOpen | BracketOpen | BraceOpen) => {
                group.chain += 1;
                let inner = Group { above: group.above + group.chain, ..Group::default() };
                self.outer_groups.push(std::mem::replace(group, inner));
            }
            (_, ParenClose | BracketClose | BraceClose) => {
                let inner = std::mem::replace(group, self.outer_groups.pop().unwrap_or_default());
                group.below = group.below.max(inner.depth());
            }
            (_, Comma) => *group = Group { above: group.above, earlier: group.depth(), ..Group::default() },
            (_, Ident("not" | "and" | "or" | "if" | "is" | "in")) => group.chain += 1,
            (_, Ident(_) | Str(_) | String(_) | Int(_) | Int128(_) | Float(_)) => {}
            (_, TemplateData(_) | BlockEnd | VariableEnd) => {}
            // See `replacement`.
            (_, Mul) => group.chain += 2,
            _ => group.chain += 1,
        }
        self.group.above + self.group.depth()
    }
}
