//! Instructions that threads execute together.

use super::reader::{Reader, Type};
use crate::error::{Error, Result};
use crate::lanes::{Register, compile, write};
use crate::mma::Mma;
use crate::program::{Collective, Operation, Reduction, Shuffle};

type Tally = fn(u32, u32) -> u32;
const UNANIMOUS: Tally = |yes, all| if yes == all { !0 } else { 0 };
const ANY: Tally = |yes, _| if yes != 0 { !0 } else { 0 };
const VOTES: Tally = |yes, _| yes;

pub fn decode(r: &mut Reader) -> Result<Operation> {
    let of_warp = matches!(r.name, "bar" | "barrier") && r.has("warp");
    let (members, kind) = match r.name {
        "mma" => return mma(r),
        "activemask" => {
            r.require(&["b32"])?;
            let to = r.output(false)?.row;
            return Ok(Operation::Compute(Box::new(move |rows, mask| write(&mut rows[to], [mask; 32], mask))));
        }
        "shfl" => (4, shuffle(r)?),
        "vote" => {
            let uniform: Tally = |yes, all| UNANIMOUS(yes, all) | !ANY(yes, all);
            let tallies = [("all", UNANIMOUS), ("any", ANY), ("uni", uniform), ("ballot", VOTES)];
            (2, Collective::Vote(reduction(r, &tallies, 1)?))
        }
        "redux" => (2, reduce(r)?),
        _ if of_warp => (0, Collective::Sync),
        _ => return barrier(r),
    };
    r.require(&["sync"])?;
    Ok(Operation::Collective { members: r.input(members, false)?.row, kind: Box::new(kind) })
}

fn reduction(r: &mut Reader, tallies: &[(&str, Tally)], predicate: usize) -> Result<Reduction> {
    r.kind()?;
    let result = r.choose(tallies).ok_or_else(|| r.unknown())?;
    Ok(Reduction { to: r.output(false)?.row, of: r.predicate_at(predicate)?, result })
}

fn barrier(r: &mut Reader) -> Result<Operation> {
    r.has("cta");
    r.has("aligned");
    let reduces = r.has("red");
    if r.operand_count() > if reduces { 3 } else { 1 } {
        return Err(Error::ptx("a barrier for part of a block is unsupported"));
    }
    r.literal(usize::from(reduces))?;
    if !reduces {
        return r.require(&["sync"]).map(|()| Operation::Barrier(None));
    }
    Ok(Operation::Barrier(Some(Box::new(reduction(r, &[("and", UNANIMOUS), ("or", ANY), ("popc", VOTES)], 2)?))))
}

fn shuffle(r: &mut Reader) -> Result<Collective> {
    r.require(&["b32"])?;
    let modes = [("up", Shuffle::Up), ("down", Shuffle::Down), ("bfly", Shuffle::Butterfly), ("idx", Shuffle::Index)];
    let count = r.length(0)?.clamp(1, 2);
    let to = r.destinations(0, count, false)?;
    Ok(Collective::Shuffle {
        mode: r.choose(&modes).ok_or_else(|| r.unknown())?,
        to: to[0].row,
        in_range: to.get(1).map(|register| register.row),
        value: r.input(1, false)?.row,
        lane: r.input(2, false)?.row,
        bounds: r.input(3, false)?.row,
    })
}

fn reduce(r: &mut Reader) -> Result<Collective> {
    r.needs(80)?;
    let name = r.one_of(&["add", "min", "max", "and", "or", "xor"]).unwrap_or_default();
    let combine: fn(u32, u32) -> u32 = match (name, r.kind()?) {
        ("add", Type::Signed(32) | Type::Unsigned(32)) => u32::wrapping_add,
        ("min", Type::Signed(32)) => |a, b| (a as i32).min(b as i32) as u32,
        ("max", Type::Signed(32)) => |a, b| (a as i32).max(b as i32) as u32,
        ("min", Type::Unsigned(32)) => u32::min,
        ("max", Type::Unsigned(32)) => u32::max,
        ("and", Type::Unsigned(32)) => |a, b| a & b,
        ("or", Type::Unsigned(32)) => |a, b| a | b,
        ("xor", Type::Unsigned(32)) => |a, b| a ^ b,
        _ => return Err(r.unknown()),
    };
    Ok(Collective::Reduce { to: r.output(false)?.row, value: r.input(1, false)?.row, combine })
}

fn mma(r: &mut Reader) -> Result<Operation> {
    r.require(&["sync", "aligned", "row", "col"])?;
    let tiles = r.choose(&[("m16n8k8", 1), ("m16n8k16", 2)]).ok_or_else(|| r.unknown())?;
    let brain = match [r.kind()?, r.kind()?, r.kind()?, r.kind()?] {
        [Type::F32, Type::F16, Type::F16, Type::F32] => false,
        [Type::F32, Type::Bf16, Type::Bf16, Type::F32] => true,
        _ => return Err(r.unknown()),
    };
    r.needs(if brain || tiles == 2 { 80 } else { 75 })?;
    let four = |registers: Vec<Register>| std::array::from_fn(|index| registers[index].row);
    let (d, c) = (four(r.destinations(0, 4, false)?), four(r.sources(3, 4, false)?));
    let (a, b) = (r.sources(1, 2 * tiles, false)?, r.sources(2, tiles, false)?);
    let steps = (0..tiles).map(|tile| [a[2 * tile].row, a[2 * tile + 1].row, b[tile].row]).collect();
    Ok(Operation::Mma(if brain { compile(Mma::<true> { d, steps, c }) } else { compile(Mma::<false> { d, steps, c }) }))
}
