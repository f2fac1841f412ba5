-- The public face of the store, described in docs/storage.md. A later migration may add columns but removes none.
-- Plain views with FINAL, because a materialized view would count every copy of a row.

CREATE OR REPLACE VIEW events AS
SELECT
    session_id, seq, ts,
    JSONExtractString(json, 'type') AS type,
    JSONExtractString(json, 'agent') AS agent,
    JSONExtractString(json, 'role') AS role,
    JSONExtractString(json, 'tool') AS tool,
    if(type = 'tool_call', coalesce(nullIf(JSONExtractString(json, 'status'), ''), 'ok'), '') AS status,
    replay, json,
    fromUnixTimestamp64Milli(toInt64(intDiv(arrival, 1000000)), 'UTC') AS arrived_at
FROM event_rows FINAL;

CREATE OR REPLACE VIEW alerts AS
SELECT
    alert_id, severity, kind, session_id, task_type, labels, ts, action, pattern, signature, tools,
    JSONExtract(json, 'seq', 'Nullable(UInt64)') AS seq,
    JSONExtractString(json, 'summary') AS summary,
    JSONExtractRaw(json, 'evidence') AS evidence,
    json
FROM alert_rows FINAL;

CREATE OR REPLACE VIEW escalations AS
SELECT alert_id, session_id, how, recipient, ts
FROM escalation_rows FINAL;

CREATE OR REPLACE VIEW sessions AS
SELECT
    session_id, task_type, labels, started_at, last_event_at,
    events, turns, tool_calls, retries, seconds, tokens, cost_usd, calls_by_tool,
    ended, expired, outcome, stuck, looping, budget_exhausted,
    toBool(stuck AND (outcome = 'escalated' OR session_id IN (
        SELECT session_id FROM escalation_rows
        WHERE alert_id IN (SELECT alert_id FROM alert_rows WHERE severity = 'P1')
    ))) AS escalated,
    wasted_turns, wasted_tokens, wasted_cost_usd, replay,
    JSONExtractString(json, 'result') AS result,
    json
FROM session_rows FINAL;

CREATE OR REPLACE VIEW dead_letters AS
SELECT place, reason, record, fromUnixTimestamp64Milli(toInt64(intDiv(arrival, 1000000)), 'UTC') AS arrived_at
FROM dead_letter_rows FINAL;

CREATE OR REPLACE VIEW metric_history AS
SELECT ts, name, task_type, value, sample
FROM metric_rows FINAL;
