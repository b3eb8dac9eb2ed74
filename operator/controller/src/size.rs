//! Plans the model's memory, and turns the plan into what its pod asks for.

use plimsoll_api::PlanFigures;
use plimsoll_plan::{Bytes, GpuType, HostLimit, Memory, Plan, Planned, Sizing, SizingError};
use plimsoll_protocol::{Inspected, Reason as Kind};

use crate::resource::validate::{Source, Valid};
use crate::status::cause::{Cause, Reason};
use crate::status::figures;
use crate::status::messages;

/// What a container's limit has over its plan.
const HEADROOM_PERCENT: u64 = 15;

/// The operator's plan, whether or not it fits.
#[derive(Debug)]
pub(crate) struct Estimate {
    planned: Planned,
    /// The GPU is not known, so only the host's figures mean anything.
    gpu_is_assumed: bool,
    /// What the download takes, or zero for a claim.
    disk: Bytes,
}

/// What a pod needs, by a plan that fits.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Needs {
    pub engine_memory: Bytes,
    pub sidecar_memory: Bytes,
    /// What the worker is to plan for, if not its cgroup's limit. It keeps the worker from spending the headroom.
    pub host_memory: Option<Bytes>,
    pub disk: Option<Bytes>,
    /// Of each GPU: its cap, or else the plan's.
    pub gpu_memory: Option<Bytes>,
}

pub(crate) fn estimate(valid: &Valid, model: &Inspected) -> Result<Estimate, Cause> {
    estimate_for(valid.sizing, valid, model)
}

fn estimate_for(sizing: Sizing, valid: &Valid, model: &Inspected) -> Result<Estimate, Cause> {
    let host = valid.memory.limit.map_or(HostLimit::Unknown, HostLimit::Worker);
    let unsupported =
        |error| Cause::new(Reason::Engine(Kind::UnsupportedModel), format!("The operator cannot plan it: {error}"));
    let description = model.config.model().map_err(unsupported)?;
    let plan = |sizing: Sizing| plimsoll_plan::plan(&description, &sizing, host);

    let described = plan(sizing);
    let gpu_is_assumed = described == Err(SizingError::GpuNotDescribed);
    let planned = if gpu_is_assumed { on_an_ample_gpu(sizing, plan) } else { described };
    let planned = planned.map_err(|error| match error {
        SizingError::CpuOnly(problem) => {
            Cause::new(Reason::DoesNotFit(Kind::UnsupportedModel), format!("Its {problem}. Remove spec.gpu"))
        }
        other => messages::failure(&other.into()),
    })?;
    let disk = match valid.source {
        Source::Remote(_) => planned.plan.disk_bytes.max(model.disk_bytes),
        Source::Claim { .. } => Bytes(0),
    };
    Ok(Estimate { planned, gpu_is_assumed, disk })
}

/// The host's share grows with the GPU, so planning for an ample one leaves room for whichever the pod finds.
fn on_an_ample_gpu(
    sizing: Sizing,
    plan: impl Fn(Sizing) -> Result<Planned, SizingError>,
) -> Result<Planned, SizingError> {
    let planned = plan(Sizing { gpu_type: Some(GpuType::LARGEST), ..sizing })?;
    match &planned.shortfall {
        Some(short) if short.memory == Memory::Device => {
            plan(Sizing { device_memory: Some(short.needed * 2), ..sizing })
        }
        _ => Ok(planned),
    }
}

impl Estimate {
    pub fn plan(&self) -> &Plan {
        &self.planned.plan
    }

    /// The host memory that the worker plans for, `steps` below this plan.
    pub fn worker_at_step(&self, valid: &Valid, model: &Inspected, steps: u32) -> Bytes {
        let lower = estimate_for(valid.sizing.stepped_down(&self.plan().limits, steps), valid, model);
        lower.as_ref().unwrap_or(self).plan().worker_bytes()
    }

    /// Goes on as if it fitted, and says whether it did not.
    pub fn waive_shortfall(&mut self) -> bool {
        self.planned.shortfall.take().is_some()
    }

    pub fn figures(&self) -> PlanFigures {
        let all = figures::of(&self.planned.plan, self.disk);
        if self.gpu_is_assumed { PlanFigures { limits: None, device: None, ..all } } else { all }
    }

    pub fn needs(&self, valid: &Valid) -> Result<Needs, Cause> {
        let Self { planned: Planned { plan, shortfall, .. }, disk, .. } = self;
        if let Some(shortfall) = shortfall {
            return Err(messages::shortfall(shortfall));
        }
        // A claim's room is known only to the sidecar, which checks it before it downloads.
        let disk = &if valid.spec.model.cache_claim.is_some() { Bytes(0) } else { *disk };
        if let Some(limit) = valid.disk.limit.filter(|limit| limit < disk) {
            let message = format!(
                "The download needs {disk} of disk but has {limit}. \
                 It fits with spec.resources.limits.ephemeral-storage: {}",
                disk.quantity()
            );
            return Err(Cause::new(Reason::DoesNotFit(Kind::DiskTooSmall), message));
        }
        Ok(Needs {
            engine_memory: with_headroom(plan.worker_bytes()).max(valid.memory.request.unwrap_or_default()),
            sidecar_memory: with_headroom(plan.sidecar_bytes()),
            host_memory: valid.memory.limit.is_none().then_some(plan.host.total_bytes),
            disk: (*disk > Bytes(0)).then(|| valid.disk.request.unwrap_or_default().max(*disk)),
            gpu_memory: valid.sizing.device_memory.or(plan.device.as_ref().map(|device| device.total_bytes)),
        })
    }
}

fn with_headroom(planned: Bytes) -> Bytes {
    planned + Bytes(planned.0.div_ceil(100) * HEADROOM_PERCENT)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{LLAMA_8B, SMOLLM2, inspected, llama_8b, model, smollm2};
    use crate::resource::validate::validate;
    use plimsoll_model::ModelShape;

    fn size(spec: Value, inspected: &Inspected) -> Result<(Estimate, Needs), Cause> {
        let model = model(spec);
        let valid = validate(&model)?;
        let estimate = estimate(&valid, inspected)?;
        let needs = estimate.needs(&valid)?;
        Ok((estimate, needs))
    }

    #[test]
    fn the_worker_arrives_at_the_operators_plan_and_leaves_the_headroom() {
        let (estimate, needs) = size(json!({}), &smollm2()).unwrap();
        let flags = Sizing { host_memory: needs.host_memory, ..Sizing::default() };
        let in_the_pod = plimsoll_plan::plan(&SMOLLM2.model(), &flags, HostLimit::Worker(needs.engine_memory)).unwrap();
        assert_eq!(in_the_pod.plan, estimate.planned.plan);
        assert_eq!(needs.engine_memory.0 * 100 / in_the_pod.plan.worker_bytes().0, 115);
    }

    #[test]
    fn under_the_users_limit_the_worker_plans_from_its_cgroup() {
        let (estimate, needs) = size(json!({"resources": {"limits": {"memory": "400Mi"}}}), &smollm2()).unwrap();
        assert_eq!(needs.host_memory, None);
        assert!(estimate.planned.plan.worker_bytes() <= Bytes::mib(400));
    }

    #[test]
    fn a_model_that_does_not_fit_is_told_by_how_much_and_what_to_edit() {
        let host = size(json!({"resources": {"limits": {"memory": "4Gi"}}}), &llama_8b()).unwrap_err();
        assert_eq!(host.reason, Reason::DoesNotFit(Kind::HostMemoryTooSmall));
        assert!(host.message.contains("but has 4.00 GiB"), "{}", host.message);
        assert!(host.message.contains("It fits with spec.resources.limits.memory: "), "{}", host.message);

        let device = size(json!({"gpu": {"type": "t4"}}), &llama_8b()).unwrap_err();
        assert_eq!(device.reason, Reason::DoesNotFit(Kind::DeviceMemoryTooSmall));
        assert!(device.message.contains("It fits with spec.gpu.type: a10g"), "{}", device.message);
    }

    #[test]
    fn int8_is_offered_by_its_field_and_refused_for_a_checkpoint_in_4_bits() {
        let offer = size(json!({"gpu": {"type": "t4"}}), &llama_8b()).unwrap_err().message;
        assert!(offer.contains("or with spec.limits.quantize: int8 (for a context of 8,192 tokens)"), "{offer}");
        let taken = json!({"gpu": {"type": "t4"}, "limits": {"quantize": "int8"}});
        assert!(size(taken.clone(), &llama_8b()).is_ok());

        let packed = inspected(ModelShape { quantization_group: Some(128), ..LLAMA_8B });
        let Cause { reason, message, .. } = size(taken, &packed).unwrap_err();
        assert_eq!(reason, Reason::Engine(Kind::InvalidSizing));
        assert!(message.starts_with("spec.limits.quantize is int8, but the checkpoint is already quant"), "{message}");
    }

    #[test]
    fn an_8_bit_cache_for_keys_with_a_bias_is_refused_by_its_field() {
        let (limits, qwen2) = (json!({"kvDtype": "fp8"}), inspected(ModelShape { qkv_bias: true, ..LLAMA_8B }));
        for spec in [json!({"limits": limits}), json!({"limits": limits, "gpu": {}})] {
            let Cause { reason, message, .. } = size(spec, &qwen2).unwrap_err();
            assert_eq!(reason, Reason::Engine(Kind::InvalidSizing));
            assert!(message.starts_with("spec.limits.kvDtype is fp8, but this model's keys have a bias"), "{message}");
            assert!(message.contains("use auto, and lower spec.limits.maxContext"), "{message}");
        }
    }

    #[test]
    fn a_model_that_the_cuda_kernels_cannot_run_fits_no_gpu() {
        let odd = inspected(ModelShape { head_dim: 100, ..LLAMA_8B });
        for gpu in [json!({"type": "l4"}), json!({})] {
            let Cause { reason, message } = size(json!({"gpu": gpu}), &odd).unwrap_err();
            assert!(reason == Reason::DoesNotFit(Kind::UnsupportedModel) && message.contains("head_dim is 100"));
        }
        assert!(size(json!({}), &odd).is_ok());
    }

    #[test]
    fn a_context_past_the_models_is_refused_by_its_field() {
        let cause = size(json!({"limits": {"maxContext": 9000}}), &smollm2()).unwrap_err();
        assert_eq!(cause.message, "spec.limits.maxContext is 9,000 tokens, but the model supports at most 8,192");
    }

    #[test]
    fn an_undescribed_gpu_gets_a_pod_however_large_the_model() {
        let huge = inspected(ModelShape { layers: 512, ..LLAMA_8B });
        let figures = size(json!({"gpu": {}}), &huge).unwrap().0.figures();
        assert_eq!((figures.limits, figures.device), (None, None));
    }

    #[test]
    fn only_a_download_needs_disk() {
        let small_disk = json!({"limits": {"ephemeral-storage": "100Mi"}});
        let from = |uri: &str| size(json!({"model": {"uri": uri}, "resources": small_disk}), &smollm2());
        assert_eq!(from("hf://org/name").unwrap_err().reason, Reason::DoesNotFit(Kind::DiskTooSmall));
        assert_eq!(from("pvc://models/name").unwrap().1.disk, None);
    }
}
