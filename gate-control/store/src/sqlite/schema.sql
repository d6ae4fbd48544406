-- The tables that store format 1 had. `schema_2.sql` has the rest.

-- A log that has been pruned begins with a row that has a hash and no body.
CREATE TABLE log (
    revision INTEGER PRIMARY KEY,
    body     TEXT NOT NULL,
    hash     BLOB NOT NULL
) STRICT;

-- The only copy of users' text. Rows are appended, and erased by overwriting them with as many
-- zeros. When a row is deleted or resized, SQLite moves its neighbours between pages, which can leave
-- copies behind that even `secure_delete` misses. So a row is deleted only among rows of zeros.
CREATE TABLE texts (
    id       INTEGER PRIMARY KEY,
    revision INTEGER NOT NULL,
    slot     INTEGER NOT NULL,
    -- Set on a grant's details. Format 1 also set it on text about an action.
    grant_id INTEGER,
    -- Set on text about an action.
    approval INTEGER,
    text     BLOB NOT NULL
) STRICT;
CREATE INDEX texts_by_revision ON texts (revision);
CREATE INDEX texts_by_grant ON texts (grant_id, revision, approval) WHERE grant_id IS NOT NULL;

-- The grants whose erasure also erases a note, or text about an action.
CREATE TABLE note_subjects (
    grant_id INTEGER NOT NULL,
    text_id  INTEGER NOT NULL,
    PRIMARY KEY (grant_id, text_id)
) STRICT, WITHOUT ROWID;

-- The ledger at the revision that the row `meta` names, once `pieces` has been folded into it.
CREATE TABLE snapshot (
    key   TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

CREATE TABLE receipts (
    revision INTEGER PRIMARY KEY,
    body     TEXT NOT NULL
) STRICT;
