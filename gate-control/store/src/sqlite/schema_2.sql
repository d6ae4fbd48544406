-- What store format 2 adds. It only makes empty tables, so a migration is quick whatever the store holds.

-- The journal of accounts. The last batch that the snapshot has is kept, for its number.
CREATE TABLE batches (
    number INTEGER PRIMARY KEY,
    body   BLOB NOT NULL
) STRICT;

-- One snapshot on its way into `snapshot`, `usage` and `trail`. It counts once its last piece is here.
CREATE TABLE pieces (
    id      INTEGER PRIMARY KEY,
    is_last INTEGER NOT NULL,
    body    BLOB NOT NULL
) STRICT;

-- The index of the log, from the mark `indexed_after` to the snapshot.
CREATE TABLE trail (
    key      INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    PRIMARY KEY (key, revision)
) STRICT, WITHOUT ROWID;

CREATE TABLE models (
    id   INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
) STRICT;

CREATE TABLE usage (
    -- 1 or 24.
    hours      INTEGER NOT NULL,
    -- Since the Unix epoch.
    start_hour INTEGER NOT NULL,
    grant_id   INTEGER NOT NULL,
    model_id   INTEGER NOT NULL,
    prompt     INTEGER NOT NULL,
    output     INTEGER NOT NULL,
    PRIMARY KEY (hours, start_hour, grant_id, model_id)
) STRICT, WITHOUT ROWID;

-- Grants that have left memory. Their text stays in `texts`.
CREATE TABLE evicted (
    id        INTEGER PRIMARY KEY,
    -- The ids from its root down, eight bytes each. NULL once it is erased.
    path      BLOB,
    -- Four bytes of the digest of its name, or NULL once it is erased.
    name_hint INTEGER,
    -- The same for its key, or NULL if an agent delegated it.
    key_hint  INTEGER,
    -- If an agent delegated it, it is deleted once this revision is pruned.
    forget_at INTEGER,
    body      TEXT NOT NULL
) STRICT;
CREATE INDEX evicted_by_path ON evicted (path) WHERE path IS NOT NULL;
CREATE INDEX evicted_by_name ON evicted (name_hint) WHERE name_hint IS NOT NULL;
CREATE INDEX evicted_by_key ON evicted (key_hint) WHERE key_hint IS NOT NULL;
CREATE INDEX evicted_by_age ON evicted (forget_at) WHERE forget_at IS NOT NULL;

-- What a task's chunks have yet to move into `note_subjects`.
CREATE TABLE unlinked_subjects (
    id      INTEGER PRIMARY KEY,
    task    INTEGER NOT NULL,
    -- The place of the first of these grants in the task's plan.
    place   INTEGER NOT NULL,
    text_id INTEGER NOT NULL,
    -- Eight bytes each.
    grants  BLOB NOT NULL
) STRICT;
CREATE INDEX unlinked_by_task ON unlinked_subjects (task, place);

-- Single values, as JSON.
CREATE TABLE marks (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT, WITHOUT ROWID;
