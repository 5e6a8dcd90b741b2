package inbox

import (
	"context"
	"crypto/sha256"
	"database/sql"
	_ "embed"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/internal/pgsafe"
	"github.com/dedup/dedup/internal/standby"
)

// The schema takes its strongest lock first, or two runs of it could deadlock.
//
//go:embed schema.sql
var schema string

// Schema returns the SQL that creates the table in PostgreSQL, or adds the columns that an existing
// one lacks. It is for your migrations, and can be run again. It is part of the stored format.
// On Supabase it also closes the table to the roles of the public API.
func Schema() string { return schema }

// SQL returns the inbox in a PostgreSQL database, through database/sql with any driver.
// For MySQL and MariaDB, see [MySQL].
func SQL(db *sql.DB) *Inbox[*sql.Tx] {
	return newInbox(&postgres[*sql.Tx]{database: sqlDatabase{db}}, refuseDrivers(db, errNotPostgres, "github.com/go-sql-driver/mysql"))
}

// Pgx returns the inbox in a PostgreSQL database, through pgx.
func Pgx(pool *pgxpool.Pool) *Inbox[pgx.Tx] {
	return newInbox(&postgres[pgx.Tx]{database: pgxDatabase{pool}}, nil)
}

// postgres is the table in PostgreSQL.
type postgres[Tx any] struct {
	database[Tx]
	replicated standby.Horizon
}

const (
	// durablyAwaited is standby.IsAwaited, once the commit has been made durable. An acknowledged message
	// would be lost with a commit that is not. The CASE makes sure that this comes first.
	durablyAwaited = `CASE WHEN ` + pgsafe.RaiseCommit + ` = 'local' THEN false ELSE current_setting('synchronous_standby_names') <> '' END`

	// These go round the columns and values of a mark. The statement says whether it made
	// the mark, and whether commits wait for a standby.
	markedAs      = `WITH marked AS (INSERT INTO dedup_inbox `
	whetherMarked = ` ON CONFLICT (key_hash) DO NOTHING RETURNING 1) SELECT EXISTS (SELECT FROM marked), ` + durablyAwaited

	// insertMark also works on a table without the columns for results.
	insertMark = markedAs + `(key_hash) VALUES ($1)` + whetherMarked

	insertBoundMark = markedAs + `(key_hash, fingerprint) VALUES ($1, $2)` + whetherMarked

	// insertMarkOfDo names the result too, so that a table without that column fails before the work runs.
	insertMarkOfDo = markedAs + `(key_hash, fingerprint, result) VALUES ($1, $2, NULL)` + whetherMarked

	// These two take hashes that stand end to end in one value, which every driver can send. The second
	// also takes their columns fingerprint, which are as long as the hashes, with zeros for none.
	insertMarks      = markedAs + `(key_hash) SELECT substring($1::bytea FROM at FOR 32)` + whichMarked
	insertBoundMarks = markedAs + `(key_hash, fingerprint) SELECT substring($1::bytea FROM at FOR 32),
	nullif(substring($2::bytea FROM at FOR 32), decode(repeat('00', 32), 'hex'))` + whichMarked
	whichMarked = ` FROM generate_series(1, length($1::bytea), 32) AS at
	ON CONFLICT (key_hash) DO NOTHING RETURNING key_hash) SELECT string_agg(key_hash, ''::bytea), ` + durablyAwaited + ` FROM marked`

	// mayUseFingerprint asks the catalog, since a statement that fails would end the caller's transaction.
	mayUseFingerprint = `SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'dedup_inbox'::regclass AND attname = 'fingerprint'
		AND has_column_privilege(attrelid, attnum, 'SELECT') AND has_column_privilege(attrelid, attnum, 'INSERT'))`

	// mayReadWriter is false for a view, and for a user who may read only some columns. Under
	// SERIALIZABLE, to read the table and then write to it would make unrelated claims fail.
	mayReadWriter = `SELECT current_setting('transaction_isolation') <> 'serializable' AND has_table_privilege('dedup_inbox', 'SELECT')
		AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'dedup_inbox'::regclass AND attname = 'xmin')`

	// writeNothing adds a mark that is no key's, and takes it back. That needs no right that a
	// claim does not, and makes the transaction's commit wait for the standby.
	writeNothing = `SAVEPOINT dedup_inbox; INSERT INTO dedup_inbox (key_hash) VALUES (decode('%x', 'hex'));
		ROLLBACK TO dedup_inbox; RELEASE dedup_inbox`
)

var readWriter = `SELECT ` + standby.Select(`(SELECT xmin FROM dedup_inbox WHERE key_hash = $1)`)

func (p *postgres[Tx]) commit(ctx context.Context, tx Tx, _ pending) error {
	return p.database.commit(ctx, tx)
}

func (p *postgres[Tx]) claim(ctx context.Context, tx Tx, _ owner, hash []byte, m mark) (c claim, err error) {
	statement, args := insertMark, []any{hash}
	switch {
	case m.ofDo:
		statement, args = insertMarkOfDo, append(args, m.column())
	case m.binding != "":
		statement, args = insertBoundMark, append(args, m.column())
	}
	err = p.queryRow(ctx, tx, statement, args...).Scan(&c.first, &c.standby)
	if err == nil && !c.first && c.standby {
		err = p.confirm(ctx, tx, hash, &c)
	}
	return c, err
}

// confirm has the commit of tx wait for the standby, unless that is known to have the mark.
func (p *postgres[Tx]) confirm(ctx context.Context, tx Tx, hash []byte, c *claim) error {
	var readable bool
	if err := p.queryRow(ctx, tx, mayReadWriter).Scan(&readable); err != nil {
		return err
	}
	if readable {
		var evidence standby.Evidence
		err := p.queryRow(ctx, tx, readWriter, hash).Scan((*string)(&evidence))
		if err != nil || p.replicated.Covers(evidence) {
			return err
		}
		// Once this commit has waited for the standby, all earlier marks are known to be there. That is noted
		// only for a duplicate's transaction, since the user's work may turn synchronous_commit off.
		c.onCommit = func() { p.replicated.Advance(evidence) }
	}
	c.unconfirmed = true
	_, err := p.exec(ctx, tx, scratchWrite())
	return err
}

func scratchWrite() string { return fmt.Sprintf(writeNothing, random(sha256.Size)) }

func (p *postgres[Tx]) claimAll(ctx context.Context, tx Tx, _ owner, hashes []byte, b bindings) (marked []byte, d pending, err error) {
	statement, args := insertMarks, []any{hashes}
	if len(b) > 0 {
		columns := make([]byte, len(hashes))
		for at := 0; at < len(hashes); at += sha256.Size {
			copy(columns[at:], b.column(hashes[at:at+sha256.Size]))
		}
		statement, args = insertBoundMarks, append(args, columns)
	}
	if err := p.queryRow(ctx, tx, statement, args...).Scan(&marked, &d.standby); err != nil {
		return nil, d, err
	}
	d.unconfirmed = d.standby && len(marked) < len(hashes)
	// A commit waits for the standby only if its transaction has written.
	if d.unconfirmed && len(marked) == 0 {
		_, err = p.exec(ctx, tx, scratchWrite())
	}
	return marked, d, err
}

func (p *postgres[Tx]) awaitsStandby(ctx context.Context, tx Tx) (awaits bool, err error) {
	err = p.queryRow(ctx, tx, `SELECT `+standby.IsAwaited).Scan(&awaits)
	return awaits, err
}

func (p *postgres[Tx]) keepsFingerprints(ctx context.Context, tx Tx) (keeps bool, err error) {
	err = p.queryRow(ctx, tx, mayUseFingerprint).Scan(&keeps)
	return keeps, err
}

func (p *postgres[Tx]) readFingerprint(ctx context.Context, tx Tx, hash []byte) (column []byte, err error) {
	err = p.queryRow(ctx, tx, `SELECT fingerprint FROM dedup_inbox WHERE key_hash = $1`, hash).Scan(&column)
	return column, err
}

// writeResult always meets the transaction's own mark. An UPDATE would have to search for
// it, and under SERIALIZABLE that read makes the calls of other keys fail.
func (p *postgres[Tx]) writeResult(ctx context.Context, tx Tx, hash, result []byte) error {
	_, err := p.exec(ctx, tx, `INSERT INTO dedup_inbox (key_hash, result) VALUES ($1, $2) ON CONFLICT (key_hash) DO UPDATE SET result = $2`, hash, result)
	return err
}

func (p *postgres[Tx]) readResult(ctx context.Context, tx Tx, hash []byte) (s stored, err error) {
	err = p.queryRow(ctx, tx, `SELECT fingerprint, result FROM dedup_inbox WHERE key_hash = $1`, hash).Scan(&s.fingerprint, &s.result)
	return s, err
}

func (p *postgres[Tx]) peek(ctx context.Context, hash []byte) (stored, error) {
	tx, end, err := p.begin(ctx)
	if err != nil {
		return stored{}, err
	}
	defer end(false)
	return p.readResult(ctx, tx, hash)
}

func (p *postgres[Tx]) ping(ctx context.Context) error {
	if _, err := p.alone(ctx, `SELECT `+pgsafe.RaiseCommit+`; `+scratchWrite()); err != nil {
		return err
	}
	// Some drivers cancel the wait for the standby when ctx ends, and the server calls that a success.
	return ctx.Err()
}

func (p *postgres[Tx]) create(ctx context.Context) error {
	// IF NOT EXISTS alone fails in a race, and its CREATE INDEX waits for all running work.
	_, err := p.alone(ctx, `DO $$ BEGIN
		PERFORM pg_advisory_xact_lock(hashtext('dedup_inbox'));
		IF to_regclass('dedup_inbox') IS NULL THEN `+schema+` END IF;
	END $$`)
	return err
}

func (p *postgres[Tx]) purge(ctx context.Context, retention time.Duration) (int64, error) {
	return p.alone(ctx, `DELETE FROM dedup_inbox WHERE key_hash = ANY (ARRAY (
		SELECT key_hash FROM dedup_inbox WHERE claimed_at < now() - $1::bigint * interval '1 microsecond'
		ORDER BY claimed_at LIMIT $2 FOR UPDATE SKIP LOCKED))`, retention.Microseconds(), purgeBatch)
}

// alone runs a statement in a transaction of its own. Under a stricter isolation
// level it would fail on the rows that another Purge has just deleted.
func (p *postgres[Tx]) alone(ctx context.Context, statement string, args ...any) (rows int64, err error) {
	tx, end, err := p.begin(ctx)
	if err == nil {
		defer func() { end(codeOf(err) == readOnly) }()
		_, err = p.exec(ctx, tx, `SET TRANSACTION ISOLATION LEVEL READ COMMITTED`)
	}
	if err == nil {
		rows, err = p.exec(ctx, tx, statement, args...)
	}
	if err == nil {
		err = p.database.commit(ctx, tx)
	}
	if err != nil {
		return 0, err
	}
	return rows, nil
}

func (p *postgres[Tx]) misuse(err error) error {
	if mysqlNumberOf(err) != "" {
		return errNotPostgres
	}
	return nil
}
