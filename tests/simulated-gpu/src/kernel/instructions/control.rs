//! Branches, barriers and fences.

use crate::{
    error::Code,
    kernel::{
        Action, Vote,
        decoder::{Decoder, access, compute},
        requests::Access,
    },
};

pub fn translate(name: &str, d: &mut Decoder) -> Option<Action> {
    match name {
        "bra" => {
            d.has("uni");
            Some(Action::Branch(d.label()?))
        }
        "ret" | "exit" => Some(Action::Exit),
        "trap" => access(|_, _, _| Err(Code::LaunchFailed.because("the kernel gave up"))),
        "bar" | "barrier" => barrier(d),
        "griddepcontrol" if d.has("wait") => access(|warp, _, active| {
            warp.early &= !active;
            Ok(())
        }),
        // One warp runs at a time, and one kernel, so there is nothing to order and nothing to hurry.
        _ => {
            d.ignore_memory_hints();
            d.one_of(&["launch_dependents", "L1", "L2"]);
            if d.has("proxy") {
                d.needs(&["async", "shared::cta"])?;
            }
            if name == "prefetch" {
                let space = d.space();
                d.address(space, Access::Load)?;
            }
            compute(|_, _| {})
        }
    }
}

/// Registers are not counted here.
pub fn setmaxnreg(d: &mut Decoder) -> Option<Action> {
    d.needs(&["sync", "aligned", "u32"])?;
    d.one_of(&["inc", "dec"])?;
    d.immediate().filter(|count| (24..=256).contains(count) && count % 8 == 0)?;
    compute(|_, _| {})
}

/// Only the forms that wait for a whole warp or a whole block.
fn barrier(d: &mut Decoder) -> Option<Action> {
    if d.has("warp") {
        d.needs(&["sync"])?;
        return Some(Action::Collective { members: d.register()?, effect: None });
    }
    d.has("cta");
    d.has("aligned");
    if d.has("sync") {
        d.immediate()?;
        return Some(Action::Barrier(None));
    }
    d.needs(&["red"])?;
    let decide: fn(u32, u32) -> u32 = match (d.kind()?, d.kind()?) {
        ("u32", "popc") => |in_favour, _| in_favour,
        ("pred", "and") => |in_favour, voters| (in_favour == voters).into(),
        ("pred", "or") => |in_favour, _| (in_favour > 0).into(),
        _ => return None,
    };
    let (result, _barrier, ballot) = (d.register()?, d.immediate()?, d.predicate()?);
    Some(Action::Barrier(Some(Vote { ballot, result, decide })))
}
