-- Are a rank's steps getting slower? This sets the later half of each capture's steps against the earlier half.
WITH steps AS (
    SELECT namespace, job, rank, node, capture,
        json_extract(body, '$.duration_ns') / 1e6 AS ms,
        ntile(2) OVER (PARTITION BY namespace, job, rank, node, capture ORDER BY time_ns) AS half
    FROM settled
    WHERE type = 'step' AND json_extract(body, '$.duration_ns') IS NOT NULL
)
SELECT namespace, job, rank, node, capture,
    count(*) AS steps,
    max(ms) AS slowest_ms,
    avg(ms) FILTER (WHERE half = 1) AS earlier_ms,
    avg(ms) FILTER (WHERE half = 2) AS later_ms
FROM steps
GROUP BY namespace, job, rank, node, capture
ORDER BY namespace, job, rank, node, capture;
