//! The tables of what kernels have.

use ebpf_ir::context::Field;
use ebpf_ir::helpers::{self, Given, Helper, Parameter};
use ebpf_ir::hooks::{Purpose, Results};
use ebpf_ir::resources::{Handle, Release};
use ebpf_ir::{ProgramType, Reg, Size, kfuncs};

#[test]
fn the_effects_of_helpers_agree_with_their_signatures() {
    for helper in (1..).map_while(Helper::get) {
        let takes = |parameter| helper.register_of(parameter).is_some();
        let (name, gives) = (helper.name, helper.gives());
        assert_eq!(takes(Parameter::Callback), !gives.is_empty(), "{name}");
        assert_eq!(helper.calls_back(), gives.last() == Some(&Given::Argument), "{name}");
        assert!(!takes(Parameter::Released) || helper.releases().is_some(), "{name}");
        if let Some((_, undo)) = helper.acquires() {
            let release = Helper::get(undo).unwrap().releases();
            assert!(matches!(release, Some(Release::Frees(_) | Release::Ends(_))), "{name}");
        }
    }
}

#[test]
fn the_numbers_of_helpers_are_those_of_their_names() {
    use helpers::*;
    for (number, name) in [
        (KTIME_GET_NS, "ktime_get_ns"),
        (OVERRIDE_RETURN, "override_return"),
        (SPIN_UNLOCK, "spin_unlock"),
        (SK_ASSIGN, "sk_assign"),
        (RINGBUF_DISCARD, "ringbuf_discard"),
        (GET_ATTACH_COOKIE, "get_attach_cookie"),
        (LOOP, "loop"),
        (GET_RETVAL, "get_retval"),
        (SET_RETVAL, "set_retval"),
        (RINGBUF_DISCARD_DYNPTR, "ringbuf_discard_dynptr"),
    ] {
        assert_eq!(Helper::get(number).unwrap().name, name);
    }
}

#[test]
fn a_kfunc_is_known_under_any_flavour() {
    assert_eq!(kfuncs::effect("bpf_iter_num_next___old"), kfuncs::Effect::AdvancesIterator);
    assert_eq!(kfuncs::acquires("bpf_iter_task_vma_new"), Some(Handle::Stack(Reg::R1)));
    assert_eq!(kfuncs::releases("bpf_obj_drop_impl"), Some(Release::Frees(Reg::R1)));
    assert_eq!(kfuncs::releases("bpf_put_file___v2"), Some(Release::Frees(Reg::R1)));
    assert_eq!(kfuncs::releases("bpf_rbtree_add_impl"), Some(Release::Consumes(Reg::R2)));
    assert_eq!(kfuncs::releaser("bpf_task_get_cgroup1"), Some("bpf_cgroup_release"));
    assert_eq!(kfuncs::releases("bpf_task_acquire"), None);
}

#[test]
fn a_message_has_its_socket_after_its_size() {
    assert_eq!(ProgramType::SkMsg.context_pointer(64), None);
    assert_eq!(ProgramType::SkMsg.context_pointer(72), Some((Size::B8, Field::Pointer)));
}

#[test]
fn results_depend_on_the_section() {
    let allowed = |section| Results::of_section(section).allowed;
    assert_eq!(allowed("cgroup_skb/ingress"), 0..=1);
    assert_eq!(allowed("cgroup_skb/egress"), 0..=3);
    assert_eq!(allowed("cgroup/recvmsg4"), 1..=1);
    assert_eq!(allowed("lsm_cgroup/inet_csk_clone"), 1..=1);
    assert_eq!(Results::of_section("mine").purpose, Purpose::Unknown);
    assert_eq!(ProgramType::CgroupSkb.greatest_result(), Some(3));
    assert_eq!(ProgramType::Tracing.greatest_result(), None);
}
