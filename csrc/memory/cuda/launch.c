/* The driver calls of one copy. */
#include "memory/cuda/copier.h"

#define ACTION "copy on the GPU"

static bool fails(struct copy *copy, CUresult result)
{
    if (!copy->failure.status)
        cuda_check(result, ACTION, &copy->failure);
    return copy->failure.status;
}

static pyxfer_status check_pages(struct copy *copy)
{
    const struct page_use *first = (struct page_use *)copy->page_uses.data;
    for (size_t left = copy->page_uses.length / sizeof *first, count = 0; left;
         first += count, left -= count) {
        for (count = 1; count < left && first[count].map == first->map;)
            count++;
        if (!pages_check(first, count, &copy->failure))
            continue;
        /* After a fault the driver finds no memory at all. */
        CUresult state = cuda.cuStreamQuery(copy->stream);
        return state ? cuda_check(state, ACTION, &copy->failure) : copy->failure.status;
    }
    return PYXFER_OK;
}

static CUdeviceptr piece_address(uint64_t side, bool is_listed, uint32_t piece, uint32_t bytes)
{
    return is_listed ? ((const uint64_t *)side)[piece] : side + (uint64_t)piece * bytes;
}

static void launch_without_kernel(struct copy *copy)
{
    const struct move *moves = copy->pinned->moves;
    for (const struct move *move = moves; move < moves + copy->move_count; move++)
        for (uint32_t piece = 0; piece < move->count; piece++) {
            CUdeviceptr to =
                piece_address(move->to, move->listed & TO_IS_LISTED, piece, move->bytes);
            CUdeviceptr from =
                piece_address(move->from, move->listed & FROM_IS_LISTED, piece, move->bytes);
            if (copy->pinned->flags.is_cancelled ||
                fails(copy, cuda.cuMemcpyAsync(to, from, move->bytes, copy->stream)))
                return;
        }
}

static void launch_kernel(struct copy *copy)
{
    const struct copier *copier = copy->copier;
    const struct move *moves = copy->pinned->moves;
    uint32_t count = (uint32_t)copy->move_count;
    void *flags = &copy->pinned->flags, *arguments[] = {&moves, &count, &flags};
    unsigned blocks = MIN((unsigned)copier->settings->gpu_thread_blocks,
                          howmany(count, BLOCK_THREADS / WARP_THREADS));
    fails(copy, cuda.cuLaunchKernel(copier->kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0,
                                    copy->stream, arguments, NULL));
}

/* A copy engine refuses more than the kernel does, such as a run from one allocation into the
 * next. But it also refuses memory that is gone, on which a kernel would end the context. */
static void launch_large_run(struct copy *copy, struct move run)
{
    const struct copier *copier = copy->copier;
    CUresult result = cuda.cuMemcpyAsync(run.to, run.from, run.bytes, copy->stream);
    if (result != CUDA_SUCCESS && copier->kernel &&
        pages_are_mapped(copier->gpu, run.to, run.bytes) &&
        pages_are_mapped(copier->gpu, run.from, run.bytes))
        copy_add_moves(copy, run);
    else
        fails(copy, result);
}

bool copy_launch(struct copy *copy)
{
    if (copy->large_runs.failed || copy->page_uses.failed || copy->counters.failed)
        error_no_memory(&copy->failure);
    if (copy->failure.status || check_pages(copy) || !copy->bytes ||
        copy->pinned->flags.is_cancelled)
        return false;
    if (copy->needs_flush && fails(copy, cuda.cuFlushGPUDirectRDMAWrites(
                                             CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                             CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)))
        return false;
    const struct move *runs = (struct move *)copy->large_runs.data;
    for (size_t i = 0; i < copy->large_runs.length / sizeof *runs && !copy->failure.status; i++)
        launch_large_run(copy, runs[i]);
    if (copy->move_count && !copy->failure.status)
        (copy->copier->kernel ? launch_kernel : launch_without_kernel)(copy);
    /* Even after a failure, as what came before it is under way. */
    copy->is_recorded = cuda.cuEventRecord(copy->event, copy->stream) == CUDA_SUCCESS;
    return true;
}

bool copy_query(struct copy *copy)
{
    CUresult result =
        copy->is_recorded ? cuda.cuEventQuery(copy->event) : cuda.cuStreamQuery(copy->stream);
    if (result != CUDA_ERROR_NOT_READY)
        fails(copy, result);
    return result == CUDA_ERROR_NOT_READY;
}
