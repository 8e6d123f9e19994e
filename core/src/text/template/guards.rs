//! Adds checks to a compiled template, wherever the interpreter itself makes a value.
//!
//! minijinja's only limit on memory is its fuel, and it has none on how deep values nest.

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueOrKwargs;
use minijinja::{Environment, Error, State, Value};

use super::appending::{append, is_list};
use super::ledger::{Ledger, admit};
use super::values::{Handle, ITEM_BYTES, Measured};

// No template can spell these names. The first four are tests, because a filter costs fuel for its text.
const OPEN_LEDGER: &str = "#open_ledger";
const WRITE: &str = "#write";
const NEEDS_ADMITTING: &str = "#needs_admitting";
const IS_LIST: &str = "#is_list";
const APPEND: &str = "#append";
const ADMIT: &str = "#admit";
const OPEN_HANDLE: &str = "#open_handle";
const CHECK_PRODUCT: &str = "#check_product";
const CHECK_SPREAD: &str = "#check_spread";

/// What a name takes in a macro's closure, which lasts to the end of the render.
const ENCLOSED_BYTES: usize = 256;
/// The length of what [`Guarded::admit_top`] adds.
const ADMITTING_INSTRUCTIONS: u32 = 4;
/// Tells the interpreter to look a filter or test up by its name.
const UNCACHED: u8 = !0;

pub(super) fn register(environment: &mut Environment) {
    environment.add_test(OPEN_LEDGER, |state: &mut State, chat_bytes: usize| {
        state.get_or_insert_extension(Ledger::new(chat_bytes));
        true
    });
    environment.add_test(WRITE, |state: &mut State, bytes: usize| Ledger::of(state).write(bytes).map(|()| true));
    environment.add_test(NEEDS_ADMITTING, |state: &mut State, value: &Value| {
        Ledger::of(state).track_text(value).map(|()| value.as_object().is_some_and(|object| !object.is::<Measured>()))
    });
    environment.add_test(IS_LIST, is_list);
    environment.add_filter(APPEND, append);
    environment.add_filter(ADMIT, |state: &mut State, value: ValueOrKwargs| admit(state, value.into_value()));
    environment.add_filter(OPEN_HANDLE, Handle::open);
    environment.add_filter(CHECK_PRODUCT, |state: &mut State, factors: Value| -> Result<Value, Error> {
        let [left, right] = [factors.get_item_by_index(0)?, factors.get_item_by_index(1)?];
        let repeated = |part: &Value, times: &Value| {
            let bytes = part.as_str().map_or_else(|| part.len().unwrap_or(0) * ITEM_BYTES, str::len);
            bytes.saturating_mul(times.as_usize().unwrap_or(0))
        };
        Ledger::of(state).check(repeated(&left, &right).max(repeated(&right, &left)))?;
        Ok(factors)
    });
    environment.add_filter(CHECK_SPREAD, |state: &mut State, lists: Value| -> Result<Value, Error> {
        let arguments = lists.try_iter()?.filter_map(|list| list.len()).fold(0, usize::saturating_add);
        Ledger::of(state).check(arguments.saturating_mul(ITEM_BYTES))?;
        Ok(lists)
    });
}

/// The same program with its guards, for a chat of this extent.
pub(super) fn insert<'source>(program: &Instructions<'source>, chat_bytes: usize) -> Instructions<'source> {
    let mut guarded = Guarded { program: Instructions::new(program.name(), program.source()), line: 0, length: 0 };
    guarded.tell(OPEN_LEDGER, chat_bytes);
    // For each of the old instructions: where its guards start, and where it is itself.
    let mut starts = Vec::new();
    let mut places = Vec::new();
    for (instruction, at) in (0..).map_while(|at| program.get(at)).zip(0..) {
        guarded.line = program.get_line(at).unwrap_or(0) as u16;
        starts.push(guarded.length);
        let instruction = guarded.before(at.checked_sub(1).and_then(|at| program.get(at)), instruction.clone());
        places.push(guarded.length);
        guarded.add([instruction.clone()]);
        guarded.after(&instruction, program.get(at + 1));
    }
    starts.push(guarded.length);
    for place in places {
        use Instruction::{BuildMacro, Iterate, Jump, JumpIfFalse, JumpIfFalseOrPop, JumpIfTrueOrPop};
        if let Some(
            Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | Iterate(target)
            | BuildMacro(_, target, _),
        ) = guarded.program.get_mut(place)
        {
            *target = starts[*target as usize];
        }
    }
    guarded.program
}

struct Guarded<'source> {
    program: Instructions<'source>,
    /// The template's line that errors in the next instructions name.
    line: u16,
    length: u32,
}

impl<'source> Guarded<'source> {
    /// Adds what goes before `instruction`, and returns it as it must then be.
    fn before(&mut self, previous: Option<&Instruction>, instruction: Instruction<'source>) -> Instruction<'source> {
        use Instruction::*;
        match instruction {
            EmitRaw(text) => self.tell(WRITE, text.len()),
            Enclose(_) => self.tell(WRITE, ENCLOSED_BYTES),
            // Sums with a constant text or number are the most common, and are spared the test.
            Add if !matches!(previous, Some(LoadConst(constant)) if !is_list(constant)) => {
                let sum = self.length + 5;
                let end = sum + 1 + ADMITTING_INSTRUCTIONS;
                self.add([DupTop, test(IS_LIST), JumpIfFalse(sum), ApplyFilter(APPEND, Some(2), UNCACHED), Jump(end)]);
            }
            Mul => self.check_operands(2, CHECK_PRODUCT),
            UnpackLists(count) => self.check_operands(count, CHECK_SPREAD),
            SetAttr(_) => {
                self.add([Swap]);
                self.admit_top();
                self.add([Swap, filter(OPEN_HANDLE)]);
            }
            // A loop keeps the arguments of `changed`.
            CallMethod(name @ "changed", count) => {
                self.add([BuildList(count.map(usize::from)), filter(ADMIT), UnpackLists(1)]);
                return CallMethod(name, None);
            }
            _ => {}
        }
        instruction
    }

    fn after(&mut self, instruction: &Instruction, next: Option<&Instruction>) {
        use Instruction::*;
        match (instruction, next) {
            // This list only carries a call's last arguments, and its keywords must stay keywords.
            (BuildList(_), Some(UnpackLists(_))) => {}
            // A loop's `cycle` can return its keywords as a map.
            (BuildList(_) | BuildTuple(_) | BuildMap(_) | CallMethod("cycle", _), _) => self.add([filter(ADMIT)]),
            (Add | Mul | StringConcat | Slice, _) => self.admit_top(),
            _ => {}
        }
    }

    fn admit_top(&mut self) {
        let end = self.length + ADMITTING_INSTRUCTIONS;
        self.add([Instruction::DupTop, test(NEEDS_ADMITTING), Instruction::JumpIfFalse(end), filter(ADMIT)]);
    }

    /// Shows the top `count` values to a filter as one list, and leaves them in place.
    fn check_operands(&mut self, count: usize, name: &'static str) {
        use Instruction::{BuildList, DiscardTop, UnpackLists};
        self.add([BuildList(Some(count)), filter(name), UnpackLists(1), DiscardTop]);
    }

    /// Calls a test with a number, for its effect.
    fn tell(&mut self, name: &'static str, number: usize) {
        self.add([Instruction::LoadConst(number.into()), test(name), Instruction::DiscardTop]);
    }

    fn add<const N: usize>(&mut self, instructions: [Instruction<'source>; N]) {
        for instruction in instructions {
            self.length = self.program.add_with_line(instruction, self.line) + 1;
        }
    }
}

fn filter(name: &str) -> Instruction<'_> {
    Instruction::ApplyFilter(name, Some(1), UNCACHED)
}

fn test(name: &str) -> Instruction<'_> {
    Instruction::PerformTest(name, Some(1), UNCACHED)
}
