-- Every statement can run twice, since a crash or a second process may repeat a migration.
--
-- Delivery is at least once, so each table collapses copies by its sorting key. `arrival` is the writer's clock in
-- nanoseconds. `precedence` falls as it rises, so the first copy wins and a second one changes nothing.
-- Partitions and retention follow arrival: by event time, replayed history would vanish at once, and agents
-- with wrong clocks would scatter one insert over more partitions than ClickHouse allows.
-- Inserts and merges are synced to disk, so the parts that a merge replaces need not be kept for the usual 8 minutes.

-- `heard_at` is the arrival time that detection was given, which a rebuild must give it again.
CREATE TABLE IF NOT EXISTS event_rows
(
    session_id String CODEC(ZSTD(1)),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    json String CODEC(ZSTD(1)),
    heard_at Float64 CODEC(ZSTD(1)),
    replay LowCardinality(String),
    arrival UInt64 CODEC(Delta, ZSTD(1)),
    arrived_at DateTime('UTC') MATERIALIZED intDiv(arrival, 1000000000) CODEC(Delta, ZSTD(1)),
    precedence UInt64 MATERIALIZED bitNot(arrival) CODEC(Delta, ZSTD(1))
)
ENGINE = ReplacingMergeTree(precedence)
PARTITION BY toMonday(arrived_at)
ORDER BY (session_id, seq)
TTL arrived_at + INTERVAL 30 DAY
SETTINGS index_granularity_bytes = 1048576, ttl_only_drop_parts = 1,
    old_parts_lifetime = 30, max_cleanup_delay_period = 60,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- `started_at` is not in the key because a late event can move it. `maturity` rises as the session goes on.
CREATE TABLE IF NOT EXISTS session_rows
(
    session_id String,
    task_type LowCardinality(String),
    labels Map(LowCardinality(String), String),
    started_at DateTime64(3, 'UTC'),
    last_event_at DateTime64(3, 'UTC'),
    events UInt64,
    turns UInt64,
    tool_calls UInt64,
    retries UInt64,
    seconds Float64,
    tokens UInt64,
    cost_usd Float64,
    calls_by_tool Map(LowCardinality(String), UInt64),
    ended Bool,
    expired Bool,
    outcome LowCardinality(String),
    stuck Bool,
    looping Bool,
    budget_exhausted Bool,
    wasted_turns UInt64,
    wasted_tokens UInt64,
    wasted_cost_usd Float64,
    replay LowCardinality(String),
    json String CODEC(ZSTD(1)),
    maturity UInt64,
    arrival UInt64,
    arrived_at DateTime('UTC') MATERIALIZED intDiv(arrival, 1000000000),
    precedence UInt128 MATERIALIZED bitShiftLeft(toUInt128(maturity), 64) + bitNot(arrival)
)
ENGINE = ReplacingMergeTree(precedence)
ORDER BY session_id
TTL arrived_at + INTERVAL 400 DAY
SETTINGS old_parts_lifetime = 30, max_cleanup_delay_period = 60,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS alert_rows
(
    alert_id String,
    severity LowCardinality(String),
    kind LowCardinality(String),
    session_id String,
    task_type LowCardinality(String),
    labels Map(LowCardinality(String), String),
    ts DateTime64(3, 'UTC'),
    action LowCardinality(String),
    json String CODEC(ZSTD(1)),
    pattern LowCardinality(String) MATERIALIZED JSONExtractString(json, 'evidence', 'pattern'),
    signature String MATERIALIZED JSONExtractString(json, 'evidence', 'signature'),
    tools Array(LowCardinality(String)) MATERIALIZED JSONExtract(json, 'evidence', 'tools', 'Array(String)'),
    arrival UInt64,
    arrived_at DateTime('UTC') MATERIALIZED intDiv(arrival, 1000000000),
    precedence UInt64 MATERIALIZED bitNot(arrival)
)
ENGINE = ReplacingMergeTree(precedence)
ORDER BY alert_id
TTL arrived_at + INTERVAL 400 DAY
SETTINGS old_parts_lifetime = 30, max_cleanup_delay_period = 60,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS escalation_rows
(
    alert_id String,
    session_id String,
    how LowCardinality(String),
    recipient String,
    ts DateTime64(3, 'UTC'),
    arrival UInt64,
    arrived_at DateTime('UTC') MATERIALIZED intDiv(arrival, 1000000000),
    precedence UInt64 MATERIALIZED bitNot(arrival)
)
ENGINE = ReplacingMergeTree(precedence)
ORDER BY (alert_id, how, recipient)
TTL arrived_at + INTERVAL 400 DAY
SETTINGS old_parts_lifetime = 30, max_cleanup_delay_period = 60,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS dead_letter_rows
(
    letter_id String,
    place String,
    reason String,
    record String CODEC(ZSTD(1)),
    arrival UInt64,
    arrived_at DateTime('UTC') MATERIALIZED intDiv(arrival, 1000000000),
    precedence UInt64 MATERIALIZED bitNot(arrival)
)
ENGINE = ReplacingMergeTree(precedence)
ORDER BY letter_id
TTL arrived_at + INTERVAL 30 DAY
SETTINGS old_parts_lifetime = 30, max_cleanup_delay_period = 60,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS metric_rows
(
    name LowCardinality(String),
    task_type LowCardinality(String),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    value Nullable(Float64),
    sample UInt64,
    arrival UInt64 CODEC(Delta, ZSTD(1)),
    arrived_at DateTime('UTC') MATERIALIZED intDiv(arrival, 1000000000) CODEC(Delta, ZSTD(1)),
    precedence UInt64 MATERIALIZED bitNot(arrival) CODEC(Delta, ZSTD(1))
)
ENGINE = ReplacingMergeTree(precedence)
ORDER BY (name, task_type, ts)
TTL arrived_at + INTERVAL 400 DAY
SETTINGS old_parts_lifetime = 30, max_cleanup_delay_period = 60,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
