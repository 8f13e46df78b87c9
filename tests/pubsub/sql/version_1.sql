-- What version 1 stores. The prefix b marks text as bytes, and h bytes in hex. Never change it.
INSERT INTO headrace_topics VALUES (7, b't', 1, 3, -1);
INSERT INTO headrace_messages VALUES
    (7, 2, 1790000000.5, 14, b'u2', b'k', b'{"a":"é"}', b'2'),
    (7, 3, 1790000000.5, 4, b'u3', b'k', b'', b'3');
INSERT INTO headrace_outbox VALUES (-1, b't', 0, 1790000000.5, 4, b'u4', b'k', b'', b'4');
INSERT INTO headrace_delayed VALUES (-1, b'digest', 7, 1790000060, 4, b'u5', b'k', b'', b'5');
INSERT INTO headrace_groups VALUES (7, 7, b'g', 1, 3);
INSERT INTO headrace_members VALUES (7, 99, 1790000030, NULL);
INSERT INTO headrace_pending VALUES
    (7, 2, 99, NULL, 1790000010, 0, 3, 1, b'Reject: no', '92989c458d5373e1f028686a'),
    (7, 3, NULL, NULL, 0, 0, 1, NULL, NULL, '92989c458d5373e1f028686a');
INSERT INTO headrace_job_queues VALUES
    (b'q', 4, b'{"submitted": 1, "last_end": 1790000002.0, "paused": null, "tallies": {}}');
INSERT INTO headrace_jobs VALUES (
    h'484aa8582b4e3db2b15adbd6c4d68fa0', b'q', b'j', 4, 0, NULL, 4000000000,
    b'{"id": "j", "number": 1, "submitted": 1790000000.0, "deadline": null,
       "forget_at": 4000000000.0, "state": "done", "attempts": 2, "sent": true,
       "started": 1790000001.0, "uuid": "u", "run": "r", "stage": null, "error": null}',
    b'{"words":7}'
);
