/* A session is one life of the connection from an initiator to a target: a set of rails, and
 * messages that travel in order over any one of them. Whatever was under way on it ends with it. */
#pragma once

#include "control/channel.h"
#include "rail/rail.h"

struct identity {
    uint64_t generation;
    uint16_t wire_version;
    uint32_t features;              /* that both ends have */
    uint8_t token[WIRE_TOKEN_SIZE]; /* of the session; further rails join by it */
    char name[NAME_SIZE];
};

/* What a rail has done since somebody last looked. */
struct rail_activity {
    bool received, received_data, sent;
};

/* stall.c */
struct rail_stall {
    struct connection_sample last_sample;
    bool has_answered, has_moved_data; /* in the last round */
    bool is_unsure;                    /* it has sent something that may be unacknowledged */
    int64_t since;                     /* when it was first seen waiting in vain, or 0 */
    unsigned rounds, witnessed_rounds;
};

struct session_stalls {
    struct timer timer;
    bool has_other_links;
    unsigned false_alarms, unheard_rounds;
    uint64_t last_path; /* that was given up */
    int64_t last_time;
};

/* A rail's membership of a session. */
struct session_rail {
    struct list node;
    struct rail *rail;
    struct session *session; /* NULL while an accepted rail is unauthenticated */
    uint64_t id;

    /* For connections that find each other through messages, as queue pairs do. */
    struct writer peer_connect_info; /* until the owner takes it */
    bool has_sent_connect_info;      /* the owner's */
    int64_t set_up_by;               /* the owner's: a set-up that takes longer is stuck */
    int64_t probe_from;              /* as its connection's, but no later than that */

    /* liveness.c */
    bool owes_heartbeat, wants_answer, is_pinged;
    bool has_slices;       /* the role sets it while it waits for their answers */
    unsigned silent_ticks; /* since anything was received */
    unsigned blamed_ticks; /* those in which an answer was due, and other rails gave one */
    struct one_sided_bytes unreported;
    size_t heartbeat_padding;
    struct rail_activity activity; /* in this tick */
    uint64_t sampled_bytes;        /* as of the last one */

    struct rail_stall stall;
    int64_t slice_time; /* the role sets it, for one-sided rails: how long slices lately took */
};

struct session;

/* The role. */
struct session_ops {
    /* Acts on a message that came over `via`. A failure ends the session. */
    pyxfer_status (*message)(struct session_rail *via, enum message_kind kind, struct reader *in,
                             struct error *error);
    /* Optional. Called at each tick until it has ended. */
    void (*tick)(struct session *session);
    void (*ended)(struct session *session, const struct error *why);
    /* It has ended, its rails are closed, and no caller holds it: the role frees it. */
    void (*destroy)(struct session *session);
};

enum session_state { SESSION_OPENING, SESSION_OPEN, SESSION_ENDED };

struct session {
    const struct session_ops *ops;
    struct context *context;
    struct domain *domain; /* held */
    struct list node;      /* on a list of the role's */
    bool is_initiator;
    enum session_state state;
    struct identity identity; /* the peer's, once it is open */
    char address[MAX_ADDRESS_TEXT];

    struct list rails; /* failed ones too, until they are closed */
    struct session_rail *message_rail;
    struct channel channel;
    bool holds_messages; /* the role sets it to keep them all back */

    struct session_rail *peers_message_rail; /* only ever compared */

    bool has_lost_rail; /* that was up */
    struct session_stalls stalls;
    int64_t kept_until; /* however silent it is: see liveness_write_expiry() */
    unsigned ticks, silent_ticks;
    struct timer timer; /* for its ticks, and in the end for freeing it */
};

#define SESSION_EACH_RAIL(member, session)                                                         \
    LIST_EACH (member, &(session)->rails, struct session_rail, node)

static inline bool session_has(const struct session *session, enum feature feature)
{
    return session->identity.features & feature;
}

/* Starts a session that is zero but for `is_initiator`, and appends it to `list`. */
void session_start(struct session *session, const struct session_ops *ops, struct context *context,
                   struct domain *domain, struct list *list);
/* Fails all that is under way. It is freed later, as our callers still hold it. */
void session_end(struct session *session, const struct error *why);

/* Write a message's members to the result of the first, then call the second. */
static inline struct writer *session_begin(struct session *session, enum message_kind kind)
{
    return channel_begin(&session->channel, kind);
}

void session_send(struct session *session);
/* For the many messages that hold one number. */
void session_send_number(struct session *session, enum message_kind kind, uint64_t number);
/* Sends those that `holds_messages` has kept back. */
void session_release_messages(struct session *session);

/* Sends all that are unacknowledged again on that rail, and later ones too. */
void session_move_messages(struct session *session, struct session_rail *member);

/* How each end names itself in the handshake. */
void put_identity(struct writer *out, const struct context *context);
void get_identity(struct reader *in, const struct rail *rail, struct identity *identity);

/* A rail's life in it. session_rail_up() is for the owner, and may give NO_MEMORY. */
void session_add_rail(struct session *session, struct session_rail *member, uint64_t id);
pyxfer_status session_rail_up(struct session_rail *member, struct error *error);
void session_rail_failed(struct session_rail *member);
void session_rail_closed(struct session_rail *member);
struct session_rail *session_find_rail(struct session *session, uint64_t id);
/* LIMIT if the peer has opened more rails than any plan has paths. */
pyxfer_status session_check_room(const struct session *session, struct error *error);

/* For the owner: adds the messages and the heartbeat that are due to the rail's frames. Returns
 * whether more are left. */
bool session_write_frames(struct session_rail *member);
/* Unlocked, for the owner: acts on a MESSAGE or a HEARTBEAT. The one-sided bytes that the latter
 * reports are counted in `traffic`. */
pyxfer_status session_receive_frame(struct session_rail *member, struct frame_header header,
                                    struct bytes body, struct traffic *traffic);

/* For closing: a receiver may close as soon as its arrival is complete, and the sender must still
 * hear of it. The second waits until the peers have had all messages, or for the deadline. */
void sessions_ask_acknowledgement(struct list *sessions);
void sessions_await_acknowledgement(struct domain *domain, struct list *sessions, int64_t deadline);
