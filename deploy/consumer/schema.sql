-- The highest revision of each id. Retractions stay, or a repeat of an older revision would bring the event back.
CREATE TABLE IF NOT EXISTS events (
    id TEXT PRIMARY KEY,
    rev INTEGER NOT NULL,
    retracted INTEGER NOT NULL,
    type TEXT NOT NULL,
    node TEXT NOT NULL,
    capture TEXT NOT NULL,
    time_ns INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_type ON events (type, node, capture);

-- Where to go on reading. It changes in the same transaction as the events.
CREATE TABLE IF NOT EXISTS offsets (
    topic TEXT NOT NULL,
    part INTEGER NOT NULL,
    next INTEGER NOT NULL,
    PRIMARY KEY (topic, part)
);

-- Ask this, not the table. Two namespaces may use one job name, so a job is the pair.
CREATE VIEW IF NOT EXISTS settled AS
SELECT id, type, node, capture, time_ns, body,
    json_extract(body, '$.labels.namespace') AS namespace,
    json_extract(body, '$.labels.job') AS job,
    json_extract(body, '$.labels.pod_name') AS pod_name,
    CAST(json_extract(body, '$.labels.rank') AS INTEGER) AS rank
FROM events
WHERE NOT retracted;
