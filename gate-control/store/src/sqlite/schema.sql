-- Store format 1.

CREATE TABLE log (
    revision INTEGER PRIMARY KEY,
    body     TEXT NOT NULL,
    hash     BLOB NOT NULL
) STRICT;

-- The only copy of users' text. Rows are appended, and erased by overwriting them with as many
-- zeros. They are never deleted or resized: SQLite would then move their neighbours between pages,
-- which can leave copies behind that even `secure_delete` misses.
CREATE TABLE texts (
    id       INTEGER PRIMARY KEY,
    revision INTEGER NOT NULL,
    slot     INTEGER NOT NULL,
    -- Set on text about a grant or its actions, and NULL on a note.
    grant_id INTEGER,
    -- Set on text about an action.
    approval INTEGER,
    text     BLOB NOT NULL
) STRICT;
CREATE INDEX texts_by_revision ON texts (revision);
CREATE INDEX texts_by_grant ON texts (grant_id, revision, approval) WHERE grant_id IS NOT NULL;

-- The grants whose erasure also erases a note.
CREATE TABLE note_subjects (
    grant_id INTEGER NOT NULL,
    text_id  INTEGER NOT NULL,
    PRIMARY KEY (grant_id, text_id)
) STRICT, WITHOUT ROWID;

-- The ledger at the revision that the row `meta` names.
CREATE TABLE snapshot (
    key   TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

CREATE TABLE receipts (
    revision INTEGER PRIMARY KEY,
    body     TEXT NOT NULL
) STRICT;
