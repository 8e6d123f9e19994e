//! Instructions that threads execute together.

use super::reader::{Reader, Type};
use crate::error::{Error, Result};
use crate::lanes::{Register, compile, write};
use crate::mma::Mma;
use crate::program::{Collective, Operation, Reduction, Shuffle};

/// Computes a vote's result from the true votes and all the votes.
type VoteResult = fn(u32, u32) -> u32;
const UNANIMOUS: VoteResult = |yes, all| if yes == all { !0 } else { 0 };
const ANY: VoteResult = |yes, _| if yes != 0 { !0 } else { 0 };
const VOTES: VoteResult = |yes, _| yes;

pub fn decode(r: &mut Reader) -> Result<Operation> {
    let is_warp_sync = matches!(r.name, "bar" | "barrier") && r.has("warp");
    let (members_operand, kind) = match r.name {
        "mma" => return mma(r),
        "activemask" => {
            r.require(&["b32"])?;
            let to = r.output(false)?.row;
            return Ok(Operation::Compute(Box::new(move |rows, mask| write(&mut rows[to], [mask; 32], mask))));
        }
        "shfl" => (4, shuffle(r)?),
        "vote" => {
            let uniform: VoteResult = |yes, all| UNANIMOUS(yes, all) | !ANY(yes, all);
            let votes = [("all", UNANIMOUS), ("any", ANY), ("uni", uniform), ("ballot", VOTES)];
            (2, Collective::Vote(reduction(r, &votes, 1)?))
        }
        "redux" => (2, reduce(r)?),
        _ if is_warp_sync => (0, Collective::Sync),
        _ => return barrier(r),
    };
    r.require(&["sync"])?;
    Ok(Operation::Collective { members: r.input(members_operand, false)?.row, kind: Box::new(kind) })
}

fn reduction(r: &mut Reader, votes: &[(&str, VoteResult)], predicate: usize) -> Result<Reduction> {
    r.kind()?;
    let result = r.choose(votes).ok_or_else(|| r.unknown())?;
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
    let is_bf16 = match [r.kind()?, r.kind()?, r.kind()?, r.kind()?] {
        [Type::F32, Type::F16, Type::F16, Type::F32] => false,
        [Type::F32, Type::Bf16, Type::Bf16, Type::F32] => true,
        _ => return Err(r.unknown()),
    };
    r.needs(if is_bf16 || tiles == 2 { 80 } else { 75 })?;
    let four = |registers: Vec<Register>| std::array::from_fn(|index| registers[index].row);
    let d = four(r.destinations(0, 4, false)?);
    let c = four(r.sources(3, 4, false)?);
    let a = r.sources(1, 2 * tiles, false)?;
    let b = r.sources(2, tiles, false)?;
    let steps = (0..tiles).map(|tile| [a[2 * tile].row, a[2 * tile + 1].row, b[tile].row]).collect();
    Ok(Operation::Mma(if is_bf16 {
        compile(Mma::<true> { d, steps, c })
    } else {
        compile(Mma::<false> { d, steps, c })
    }))
}
