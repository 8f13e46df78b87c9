BEGIN TRANSACTION;
CREATE TABLE headrace_delayed (
    id integer PRIMARY KEY,
    digest blob NOT NULL UNIQUE,
    topic bigint NOT NULL,
    due double precision NOT NULL,
    size bigint NOT NULL,
    uuid blob NOT NULL,
    key blob NOT NULL,
    metadata blob NOT NULL,
    payload blob NOT NULL
);
INSERT INTO "headrace_delayed" VALUES(1,X'ADCA4338C0EAF7382DCD6FC1E02569492519949ECC5BBEFA71EFC8EB5933BF93',2,1798915056.0,146,X'31663064653430322D333063622D383438652D393331392D313535353631663962623464',X'7469636B',X'7B225F77617465726D696C6C5F64656C617965645F756E74696C223A22323032372D30312D30325431383A33373A33365A222C225F77617465726D696C6C5F64656C617965645F666F72223A22302E393973227D',X'22323032372D30312D30325431383A33373A33365A22');
CREATE TABLE headrace_groups (
    id integer PRIMARY KEY,
    topic bigint NOT NULL,
    name blob NOT NULL,
    done bigint NOT NULL,
    seen bigint NOT NULL,
    UNIQUE (topic, name)
);
INSERT INTO "headrace_groups" VALUES(1,2,X'73686F702E68',3,3);
CREATE TABLE headrace_inbox (
    digest blob PRIMARY KEY,
    expires double precision NOT NULL
) WITHOUT ROWID;
INSERT INTO "headrace_inbox" VALUES(X'6F6E636520303030303030303030303030303030312034323A37',3.79891505304756069193e+09);
CREATE TABLE headrace_job_events (
    queue blob NOT NULL,
    change bigint NOT NULL,
    events blob NOT NULL,
    PRIMARY KEY (queue, change)
);
CREATE TABLE headrace_job_queues (
    name blob PRIMARY KEY,
    changes bigint NOT NULL,
    state blob NOT NULL
);
CREATE TABLE headrace_job_sets (
    name blob NOT NULL,
    sort text NOT NULL,
    id blob NOT NULL,
    PRIMARY KEY (name, sort)
) WITHOUT ROWID;
CREATE TABLE headrace_jobs (
    digest blob PRIMARY KEY,
    queue blob NOT NULL,
    value blob NOT NULL
);
CREATE TABLE headrace_members (
    group_id bigint NOT NULL,
    id bigint NOT NULL,
    expires double precision NOT NULL,
    suspect bigint,
    PRIMARY KEY (group_id, id)
) WITHOUT ROWID;
CREATE TABLE headrace_messages (
    topic bigint NOT NULL,
    position bigint NOT NULL,
    published_at double precision NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    size bigint NOT NULL,
    uuid blob NOT NULL,
    key blob NOT NULL,
    metadata blob NOT NULL,
    payload blob NOT NULL,
    PRIMARY KEY (topic, position)
);
INSERT INTO "headrace_messages" VALUES(1,1,1.79891505304700279237e+09,4,X'34323A37',X'',X'',X'');
INSERT INTO "headrace_messages" VALUES(3,1,1.79891505401899528507e+09,58,X'30633463303063312D616361642D386535302D393736312D303163303235633138613134',X'',X'',X'22323032372D30312D30325431383A33373A33345A22');
INSERT INTO "headrace_messages" VALUES(2,3,1.79891505500772023204e+09,147,X'63663732373732302D316630322D383635302D393161332D346532333761613234303939',X'7469636B',X'7B225F77617465726D696C6C5F64656C617965645F756E74696C223A22323032372D30312D30325431383A33373A33355A222C225F77617465726D696C6C5F64656C617965645F666F72223A22302E39373973227D',X'22323032372D30312D30325431383A33373A33355A22');
INSERT INTO "headrace_messages" VALUES(3,2,1.7989150550090119839e+09,58,X'62396331636637332D333039332D383535362D623630642D366166643565623564613534',X'',X'',X'22323032372D30312D30325431383A33373A33355A22');
CREATE TABLE headrace_outbox (
    id integer PRIMARY KEY,
    topic blob NOT NULL,
    due double precision NOT NULL DEFAULT 0,
    published_at double precision NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    size bigint NOT NULL,
    uuid blob NOT NULL,
    key blob NOT NULL,
    metadata blob NOT NULL,
    payload blob NOT NULL
);
CREATE TABLE headrace_pending (
    group_id bigint NOT NULL,
    position bigint NOT NULL,
    member bigint,
    turn double precision,
    not_before double precision NOT NULL DEFAULT 0,
    crashes bigint NOT NULL DEFAULT 0,
    attempt bigint NOT NULL DEFAULT 1,
    hopeless bigint,
    error blob,
    lane text,
    PRIMARY KEY (group_id, position)
) WITHOUT ROWID;
CREATE TABLE headrace_topics (
    id integer PRIMARY KEY,
    name blob NOT NULL UNIQUE,
    trimmed bigint NOT NULL DEFAULT 0,
    written bigint NOT NULL DEFAULT 0,
    last_number bigint NOT NULL DEFAULT -1
);
INSERT INTO "headrace_topics" VALUES(1,X'68656164726163652E74656C656772616D2E76313A3432',0,1,-1);
INSERT INTO "headrace_topics" VALUES(2,X'68656164726163652E63726F6E2E76313A73686F702E683A5554433A2A202A202A202A202A202A',2,3,1798915056);
INSERT INTO "headrace_topics" VALUES(3,X'7469636B73',0,2,-1);
CREATE TABLE headrace_version (version integer NOT NULL);
INSERT INTO "headrace_version" VALUES(1);
CREATE INDEX headrace_outbox_order ON headrace_outbox (topic, id);
CREATE INDEX headrace_delayed_order ON headrace_delayed (topic, due, id);
CREATE INDEX headrace_inbox_expires ON headrace_inbox (expires);
CREATE INDEX headrace_pending_lanes ON headrace_pending (lane, position) WHERE lane IS NOT NULL;
CREATE INDEX headrace_pending_turns ON headrace_pending (group_id, turn, position) WHERE turn IS NOT NULL;
COMMIT;
