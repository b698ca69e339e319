from pathlib import Path

import pytest

from laggard.readers.files import InputFile
from laggard.readers.spans import Kind, Op
from laggard.readers.traces.classify import classify_kineto, classify_plain, element_bytes
from laggard.readers.traces.rank_hint import rank_in_name


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long)", Op.ALL_REDUCE),
        (
            "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
            Op.REDUCE_SCATTER,
        ),
        ("ncclDevKernel_Reduce_Sum_f32_RING_LL", Op.REDUCE),
        ("ncclDevKernel_SendRecv", Op.SEND_RECV),
        ("void userbuffers_fp16_sum_inplace_gpu_mc_rs_oop<4>(int)", Op.REDUCE_SCATTER),
        ("void userbuffers_fp16_sum_inplace_gpu_rw_ag<8>(int)", Op.ALL_GATHER),
        ("void userbuffers_fp16_sum_inplace_gpu_rr<8>(int)", Op.ALL_REDUCE),
        ("kuserbuffers_pushrecv(int, int)", Op.UNKNOWN),
        ("kuserbuffers_pushsendrecv_multiatomic(int*)", Op.UNKNOWN),
        ("c10d::symmetric_memory::barrier_kernel(unsigned int**, int)", Op.BARRIER),
        ("c10d::symmetric_memory::wait_signal_kernel(unsigned int**)", Op.UNKNOWN),
        ("c10d::nvshmem_extension::allToAllV_2d(void*)", Op.ALL_TO_ALL),
        ("void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)", Op.BARRIER),
        ("nvshmemi_signal_wait_until_on_stream_kernel(unsigned long*)", Op.UNKNOWN),
        ("void deep_ep::intranode::barrier<8>(int**, int)", Op.BARRIER),
        ("ncclAllGatherRingLLKernel_copy_i8(ncclColl)", Op.ALL_GATHER),
        ("ncclSymDevKernel_AllReduce_AGxLL_R_sum_bf16", Op.ALL_REDUCE),
        ("ncclDevKernel_Generic(ncclDevComm*, channelMasks, ncclWork*)", Op.UNKNOWN),
        ("void rcclGenericKernel<2, false>(ncclDevKernelArgsStorage<4096ul>)", Op.UNKNOWN),
        ("void dpsk::ep::internode::dispatch<false, 4>(int4*)", Op.ALL_TO_ALL),
        ("void deep_ep::intranode::cached_notify_combine<8>(void**)", Op.ALL_TO_ALL),
        (
            "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>()",
            Op.ALL_REDUCE,
        ),
        ("void vllm::cross_device_reduce_1stage<half, 8>()", Op.ALL_REDUCE),
    ],
)
def test_communication_kernels(name, op):
    found = classify_kineto("kernel", name)
    assert (found.kind, found.on_device, found.op) == (Kind.COMMUNICATION, True, op)


@pytest.mark.parametrize(
    "name",
    [
        "void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)",
        "void at::native::_scatter_gather_elementwise_kernel<128, 4>()",
        "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
        "void cub::DeviceReduceKernel<ncclFloat_t>()",
        "triton_poi_fused_all_gather_into_tensor_0",
    ],
)
def test_kernels_that_only_sound_like_communication(name):
    assert classify_kineto("kernel", name).kind == Kind.COMPUTE


ANNOTATIONS = {
    Kind.STEP: ["ProfilerStep#12"],
    Kind.COMMUNICATION: ["gloo:all_reduce", "gloo:recvAnySource", "mpi:broadcast"],
    Kind.DATALOAD: [
        "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
        "data_loading",
        "## load data ##",
        "DataLoader",
        "get_batch",
        "batch-generator",
        "[pl][profile][_TrainingEpochLoop].train_dataloader_next",
    ],
    Kind.GC: ["gc.collect", "GC", "garbage_collection"],
    Kind.CHECKPOINT: ["save_checkpoint", "checkpoint", "torch.save", "save-checkpoint 500"],
    Kind.OPTIMIZER: ["Optimizer.step#AdamW.step", "optimizer_step", "## optimizer ##"],
    Kind.ANNOTATION: [
        "nccl:all_reduce",
        "activation_checkpoint",
        "checkpoint_wrapper",
        "load_checkpoint",
        "Optimizer.zero_grad#SGD.zero_grad",
        "DistributedDataParallel.forward",
        "batch_norm",
        "gcn_layer",
        "train_step",
    ],
}


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k, ns in ANNOTATIONS.items() for n in ns])
def test_annotations(kind, name):
    assert classify_kineto("user_annotation", name).kind == kind


@pytest.mark.parametrize(
    ("category", "name", "kind"),
    [
        ("gpu_user_annotation", "ProfilerStep#3", Kind.ANNOTATION),
        ("gpu_user_annotation", "gloo:all_reduce", Kind.ANNOTATION),
        ("Operator", "ProfilerStep#3", Kind.STEP),
        ("cpu_op", "CheckpointFunction", Kind.OPERATOR),
        ("cpu_op", "aten::data", Kind.OPERATOR),
        ("python_function", "Python GC", Kind.GC),
        ("python_function", "torch/serialization.py(945): save", Kind.CHECKPOINT),
        ("python_function", "torch/utils/checkpoint.py(343): checkpoint", Kind.PYTHON),
        ("cuda_driver", "cuLaunchKernelEx", Kind.LAUNCH),
        ("Memcpy", "Memcpy HtoD (Pageable -> Device)", Kind.MEMORY),
        ("Trace", "PyTorch Profiler (0)", Kind.OTHER),
    ],
)
def test_the_category_decides_first(category, name, kind):
    assert classify_kineto(category, name).kind == kind


@pytest.mark.parametrize(
    ("name", "kind", "op"),
    [
        ("iteration 7", Kind.STEP, Op.UNKNOWN),
        ("optimizer step", Kind.OPTIMIZER, Op.UNKNOWN),
        ("grad-allreduce", Kind.COMMUNICATION, Op.ALL_REDUCE),
        ("send-forward", Kind.COMMUNICATION, Op.SEND),
        ("recv_backward", Kind.COMMUNICATION, Op.RECV),
        ("send_forward_recv_backward", Kind.COMMUNICATION, Op.SEND_RECV),
        ("reduce_mean", Kind.ANNOTATION, Op.UNKNOWN),
    ],
)
def test_other_tracers_names(name, kind, op):
    found = classify_plain("", name)
    assert (found.kind, found.op) == (kind, op)


def test_element_sizes():
    dtypes = ["Float", "c10::BFloat16", "long int", "Byte", "Float8_e4m3fn", "TensorList"]
    assert [element_bytes(dtype) for dtype in dtypes] == [4, 2, 8, 1, 1, 0]


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("rank-12.json.gz", 12),
        ("step100_rank3_of_8.json", 3),
        ("local_rank1_rank9.json", 9),
        ("worker5_step_12.1694128201549.pt.trace.json", 5),
        ("worker0.1623143089861.pt.trace.json.gz", 0),
        ("rank7/trace.json", 7),
        ("trace_4.json", 4),
        ("4.json", 4),
        ("gpu-node-17_48213.1694128201549.pt.trace.json", None),
        ("job-worker-3_482.1694128201549.pt.trace.json", None),
        ("worker_482.1694128201549.pt.trace.json", None),
        ("libkineto_activities_1074.json", None),
        ("trace_20240715.json", None),
        ("rank-1694128201549.json", None),
        ("resnet50.json", None),
    ],
)
def test_rank_in_a_file_name(name, rank):
    assert rank_in_name(InputFile(Path("run") / name)) == rank
