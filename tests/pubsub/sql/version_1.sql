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
    (b'q', 4, b'{"number": 2, "next_check": 4000000000000, "last_end": 1790000002000}');
INSERT INTO headrace_jobs VALUES
    (h'1a4e43b4f8228b2beeb13da7952222b8', b'q',
     b'["j", 1, 1790000000000, "done", "done", 0, "", "", true, "", 0, false, 2, 0, 0, 4000000000000,
        "", "", "r", 1790000001000, 2, 0, "", "", "", 0, "", false, "", 0]'),
    (h'c8ce4b22f3abf3fdcda491c5ff109a02', b'q', b'"{\"words\":7}"');
