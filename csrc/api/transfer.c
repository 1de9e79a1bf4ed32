/* The exported functions on transfers and arrivals. */
#include "api/call.h"

#include <string.h>

#define KNOWN_FLAGS                                                                                \
    ((2 * PYXFER_ABORT - 1) | PYXFER_DETACHED | PYXFER_LENIENT | PYXFER_PIECES_LATER |             \
     PYXFER_UNCOUNTED | PYXFER_PROBE)

static pyxfer_status check_timeout(double timeout)
{
    return timeout >= 0 ? PYXFER_OK
                        : call_invalid("a timeout must be positive, or 0 for the default");
}

static pyxfer_status check_request_text(const char *text, struct error *error)
{
    if (text && !*text)
        return error_set(error, PYXFER_INVALID, "a request's text id is empty");
    if (text && strnlen(text, NAME_SIZE) == NAME_SIZE)
        return error_set(error, PYXFER_LIMIT, "a request's id has at most %d bytes",
                         PYXFER_MAX_NAME);
    return PYXFER_OK;
}

static pyxfer_status check_request(const pyxfer_transfer_options *options)
{
    uint32_t flags = options->flags;
    if (!(flags & PYXFER_HAS_REQUEST))
        return call_invalid("a text id and an abort need PYXFER_HAS_REQUEST");
    if (flags & PYXFER_ABORT && flags & (PYXFER_MORE | PYXFER_PIECES_LATER))
        return call_invalid("nothing follows an abort");
    return check_request_text(options->request_text, call_error());
}

static pyxfer_status read_options(const pyxfer_transfer_options *given,
                                  pyxfer_transfer_options *options)
{
    if (!given)
        *options = (pyxfer_transfer_options){0};
    else if (call_read_struct(options, sizeof *options, given, "pyxfer_transfer_options"))
        return PYXFER_INVALID;
    uint32_t flags = options->flags;
    if (flags & ~(uint32_t)KNOWN_FLAGS)
        return call_invalid("flags has bits that this release does not know");
    if (flags & PYXFER_MORE && !(flags & PYXFER_HAS_REQUEST))
        return call_invalid("only a transfer with a request id can promise more");
    if (flags & PYXFER_AFTER_STREAM && flags & PYXFER_AFTER_EVENT)
        return call_invalid("a transfer can follow a stream or an event, but not both");
    if (flags & PYXFER_HIGH_PRIORITY && flags & PYXFER_LOW_PRIORITY)
        return call_invalid("a transfer's priority can be high or low, but not both");
    if (options->result && !call_struct_size(options->result))
        return call_invalid("the size of `result` is not set");
    if (call_check_wait(options->wait))
        return PYXFER_INVALID;
    size_t longest =
        flags & PYXFER_LENIENT ? PYXFER_LENIENT_MAX_NOTIFICATION : PYXFER_MAX_NOTIFICATION;
    if (options->notification && options->notification_length > longest)
        return error_set(call_error(), PYXFER_LIMIT, "a notification has at most %zu bytes",
                         longest);
    if ((options->request_text || flags & PYXFER_ABORT) && check_request(options))
        return call_error()->status;
    return check_timeout(options->timeout);
}

static pyxfer_status describe(pyxfer_transfer *transfer, pyxfer_transfer_info *info)
{
    pyxfer_transfer_info ours = {.status = transfer->status};
    int64_t end = ours.status == PYXFER_PENDING ? clock_now() : transfer->completed;
    ours.elapsed = clock_seconds(end - transfer->submitted);
    if (transfer->is_arrival)
        ours.bytes = arrival_bytes(transfer);
    else
        transfer_describe(transfer, end, &ours);
    return call_write_struct(info, &ours, sizeof ours);
}

/* A caller's pieces, in one of their forms. */
struct given_pieces {
    const pyxfer_list *list;
    const pyxfer_grid *grid;
    pyxfer_picked *picked;
};

static pyxfer_status read_pieces(struct batch *batch, const struct given_pieces *pieces,
                                 struct error *error)
{
    return pieces->list   ? batch_from_list(batch, pieces->list, error)
           : pieces->grid ? batch_from_grid(batch, pieces->grid, error)
                          : batch_from_picked(batch, pieces->picked, error);
}

/* After a submission has failed with `status`. `pieces` is NULL if it was for those. The failure's
 * message stays. */
static pyxfer_status refused(pyxfer_status status, pyxfer_peer *peer,
                             const struct given_pieces *pieces,
                             const pyxfer_transfer_options *given)
{
    const uint32_t part = PYXFER_HAS_REQUEST | PYXFER_MORE;
    pyxfer_transfer_options options = {0};
    struct error error;
    if (given)
        memcpy(&options, given, MIN(sizeof options, call_struct_size(given)));
    if (call_is_refused(call_engine_of_peer(peer)) ||
        (options.flags & (part | PYXFER_PIECES_LATER)) != part ||
        check_request_text(options.request_text, &error))
        return status;
    struct batch batch = {0};
    bool is_known = pieces && !read_pieces(&batch, pieces, &error);
    transfer_refused(peer, is_known ? &batch : NULL, &options);
    batch_free(&batch);
    return status;
}

static pyxfer_status try_submit(pyxfer_peer *peer, pyxfer_direction direction,
                                const struct given_pieces *pieces,
                                const pyxfer_transfer_options *given, pyxfer_transfer **transfer)
{
    pyxfer_engine *engine = call_engine_of_peer(peer);
    CALL_REQUIRE(engine, transfer);
    if (direction != PYXFER_READ && direction != PYXFER_WRITE)
        return call_invalid("the direction is neither PYXFER_READ nor PYXFER_WRITE");
    pyxfer_transfer_options options;
    pyxfer_status status = read_options(given, &options);
    if (status)
        return status;
    struct batch batch = {0};
    struct error error;
    status = read_pieces(&batch, pieces, &error);
    if (!status && options.flags & PYXFER_ABORT && batch.pieces)
        status = error_set(&error, PYXFER_INVALID, "an abort has no pieces");
    if (status)
        batch_free(&batch);
    else
        status =
            transfer_submit(peer, direction == PYXFER_WRITE, &batch, &options, transfer, &error);
    if (status)
        return call_result(status, &error);
    if (options.flags & PYXFER_DETACHED || (options.result && (*transfer)->status == PYXFER_OK &&
                                            !describe(*transfer, options.result))) {
        handle_release(*transfer);
        *transfer = NULL;
    } else {
        engine->references++;
    }
    return PYXFER_OK;
}

static pyxfer_status submit(pyxfer_peer *peer, pyxfer_direction direction,
                            struct given_pieces pieces, const pyxfer_transfer_options *options,
                            pyxfer_transfer **transfer)
{
    pyxfer_status status = try_submit(peer, direction, &pieces, options, transfer);
    return status ? refused(status, peer, &pieces, options) : PYXFER_OK;
}

pyxfer_status pyxfer_submit(pyxfer_peer *peer, pyxfer_direction direction, pyxfer_region local,
                            uint64_t local_offset, pyxfer_region remote, uint64_t remote_offset,
                            uint64_t length, const pyxfer_transfer_options *options,
                            pyxfer_transfer **transfer)
{
    pyxfer_list list = {.local = local,
                        .remote = remote,
                        .count = 1,
                        .local_offsets = &local_offset,
                        .remote_offsets = &remote_offset,
                        .length = length};
    return submit(peer, direction, (struct given_pieces){.list = &list}, options, transfer);
}

pyxfer_status pyxfer_submit_list(pyxfer_peer *peer, pyxfer_direction direction,
                                 const pyxfer_list *list, const pyxfer_transfer_options *options,
                                 pyxfer_transfer **transfer)
{
    pyxfer_list ours;
    if (call_read_struct(&ours, sizeof ours, list, "pyxfer_list"))
        return refused(PYXFER_INVALID, peer, NULL, options);
    if (ours.count && (!ours.local_offsets || !ours.remote_offsets))
        return refused(call_invalid("the list's offsets are NULL"), peer, NULL, options);
    return submit(peer, direction, (struct given_pieces){.list = &ours}, options, transfer);
}

static pyxfer_status read_grid(const pyxfer_grid *given, pyxfer_grid *grid)
{
    if (call_read_struct(grid, sizeof *grid, given, "pyxfer_grid"))
        return PYXFER_INVALID;
    if (grid->field_count && grid->index_count &&
        (!grid->fields || !grid->local_indexes || !grid->remote_indexes))
        return call_invalid("the grid's fields or indexes are NULL");
    return PYXFER_OK;
}

pyxfer_status pyxfer_submit_grid(pyxfer_peer *peer, pyxfer_direction direction,
                                 const pyxfer_grid *grid, const pyxfer_transfer_options *options,
                                 pyxfer_transfer **transfer)
{
    pyxfer_grid ours;
    if (read_grid(grid, &ours))
        return refused(PYXFER_INVALID, peer, NULL, options);
    return submit(peer, direction, (struct given_pieces){.grid = &ours}, options, transfer);
}

pyxfer_status pyxfer_submit_picked(pyxfer_peer *peer, pyxfer_direction direction,
                                   pyxfer_picked *picked, const pyxfer_transfer_options *options,
                                   pyxfer_transfer **transfer)
{
    CALL_REQUIRE(call_engine_of_peer(peer), picked);
    return submit(peer, direction, (struct given_pieces){.picked = picked}, options, transfer);
}

pyxfer_status pyxfer_notify(pyxfer_peer *peer, const pyxfer_transfer_options *options,
                            pyxfer_transfer **transfer)
{
    return submit(peer, PYXFER_WRITE, (struct given_pieces){.list = &(pyxfer_list){0}}, options,
                  transfer);
}

pyxfer_status pyxfer_expect(pyxfer_engine *engine, uint64_t request, uint32_t senders,
                            double timeout, pyxfer_transfer **arrival)
{
    CALL_REQUIRE(engine, arrival);
    if (!senders)
        return call_invalid("an arrival needs at least one sender");
    pyxfer_request whole = {
        .size = sizeof whole, .number = request, .senders = senders, .timeout = timeout};
    return pyxfer_expect_request(engine, &whole, arrival);
}

pyxfer_status pyxfer_expect_request(pyxfer_engine *engine, const pyxfer_request *request,
                                    pyxfer_transfer **arrival)
{
    CALL_REQUIRE(engine, arrival);
    pyxfer_request ours;
    if (call_read_struct(&ours, sizeof ours, request, "pyxfer_request") ||
        check_timeout(ours.timeout) || check_request_text(ours.text, call_error()))
        return call_error()->status;
    if (ours.count && (!ours.addresses || !ours.lengths))
        return call_invalid("the request's addresses or lengths are NULL");
    if (ours.count > PYXFER_MAX_PIECES)
        return error_set(call_error(), PYXFER_LIMIT, "a request has at most %d ranges",
                         PYXFER_MAX_PIECES);
    pyxfer_status status = arrival_expect(engine->target, &ours, arrival, call_error());
    engine->references += !status;
    return status;
}

pyxfer_status pyxfer_decline(pyxfer_engine *engine, const char *request)
{
    CALL_REQUIRE(engine, request);
    pyxfer_status status = check_request_text(request, call_error());
    return status ? status : arrival_decline(engine->target, request, call_error());
}

static pyxfer_engine *engine_of(const pyxfer_transfer *transfer)
{
    return transfer ? CONTAINER_OF(transfer->queue, pyxfer_engine, context.completions) : NULL;
}

pyxfer_status pyxfer_supply(pyxfer_transfer *transfer, const pyxfer_grid *grid, int is_last)
{
    CALL_REQUIRE(engine_of(transfer), transfer);
    if (transfer->is_arrival)
        return call_invalid("an arrival takes no pieces");
    pyxfer_grid ours;
    if (read_grid(grid, &ours))
        return PYXFER_INVALID;
    struct batch batch = {0};
    struct error error;
    if (!batch_from_grid(&batch, &ours, &error))
        return transfer_supply(transfer, &batch, is_last, call_error());
    batch_free(&batch);
    transfer_cancel(transfer, &error);
    return PYXFER_OK;
}

pyxfer_status pyxfer_fill_gaps(pyxfer_peer *peer, const pyxfer_list *list,
                               const pyxfer_transfer_options *options)
{
    CALL_REQUIRE(call_engine_of_peer(peer), list);
    struct batch batch = {0};
    pyxfer_status status = batch_from_list(&batch, list, call_error());
    if (!status)
        transfer_fill_gaps(peer, &batch, options);
    batch_free(&batch);
    return status;
}

pyxfer_status pyxfer_wait(pyxfer_transfer *transfer, double timeout)
{
    CALL_REQUIRE(engine_of(transfer), transfer);
    if (call_check_wait(timeout))
        return PYXFER_INVALID;
    pyxfer_status status = transfer->status;
    if (timeout != 0)
        status = transfer->is_arrival ? handle_wait(transfer, clock_after(clock_now(), timeout))
                                      : transfer_wait(transfer, timeout);
    return call_result(status, &transfer->error);
}

pyxfer_status pyxfer_wait_any(pyxfer_transfer *const *transfers, size_t count, double timeout,
                              size_t *index)
{
    if (!transfers || !count)
        return call_invalid("there is no transfer to wait for");
    pyxfer_engine *engine = engine_of(transfers[0]);
    CALL_REQUIRE(engine, index);
    if (call_check_wait(timeout))
        return PYXFER_INVALID;
    for (size_t i = 1; i < count; i++)
        if (engine_of(transfers[i]) != engine)
            return call_invalid("the transfers must all belong to one engine");
    return handles_wait_any(transfers, count, clock_after(clock_now(), timeout), index,
                            call_error());
}

static pyxfer_status stop(pyxfer_transfer *transfer)
{
    static const struct error cancelled = {PYXFER_CANCELLED, "the transfer was cancelled"};
    if (transfer->status != PYXFER_PENDING)
        return transfer->status;
    if (transfer->is_arrival)
        arrival_revoke(transfer);
    else
        transfer_cancel(transfer, &cancelled);
    return handle_sleep(transfer, NEVER);
}

pyxfer_status pyxfer_cancel(pyxfer_transfer *transfer)
{
    CALL_REQUIRE(engine_of(transfer), transfer);
    return transfer->is_arrival ? call_invalid("an arrival is revoked, not cancelled")
                                : call_result(stop(transfer), &transfer->error);
}

pyxfer_status pyxfer_fail(pyxfer_transfer *transfer, pyxfer_status status, const char *why)
{
    CALL_REQUIRE(engine_of(transfer), why);
    if (status <= PYXFER_PENDING || status > PYXFER_CLOSED)
        return call_invalid("the status is not a failure");
    struct error failure;
    error_set(&failure, status, "%s", why);
    if (transfer->status != PYXFER_PENDING)
        return PYXFER_OK;
    if (transfer->is_arrival)
        arrival_fail(transfer, &failure);
    else
        transfer_cancel(transfer, &failure);
    return PYXFER_OK;
}

int pyxfer_may_have_notified(pyxfer_transfer *transfer)
{
    return call_is_refused(engine_of(transfer)) || transfer->is_arrival ||
           transfer_may_have_notified(transfer);
}

pyxfer_status pyxfer_start_revoke(pyxfer_transfer *arrival)
{
    CALL_REQUIRE(engine_of(arrival), arrival);
    if (arrival->is_arrival && arrival->status == PYXFER_PENDING)
        arrival_revoke(arrival);
    return PYXFER_OK;
}

pyxfer_status pyxfer_revoke(pyxfer_transfer *arrival)
{
    CALL_REQUIRE(engine_of(arrival), arrival);
    return arrival->is_arrival ? call_result(stop(arrival), &arrival->error)
                               : call_invalid("an outgoing transfer is cancelled, not revoked");
}

pyxfer_status pyxfer_watch(pyxfer_transfer *transfer, uint64_t tag)
{
    CALL_REQUIRE(engine_of(transfer), transfer);
    return handle_watch(transfer, tag, call_error());
}

pyxfer_status pyxfer_transfer_describe(pyxfer_transfer *transfer, pyxfer_transfer_info *info)
{
    CALL_REQUIRE(engine_of(transfer), info);
    return describe(transfer, info);
}

void pyxfer_transfer_free(pyxfer_transfer *transfer)
{
    pyxfer_engine *engine = engine_of(transfer);
    if (call_is_refused(engine))
        return;
    stop(transfer);
    handle_unwatch(transfer);
    handle_release(transfer);
    engine_release(engine);
}
