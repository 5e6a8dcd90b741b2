package bench

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib" // the driver for database/sql

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
)

// An inboxDriver is an inbox, and what it takes to write the same transaction by hand.
type inboxDriver[Tx any] struct {
	box *inbox.Inbox[Tx]
	// transact commits if work returns true, and otherwise rolls back.
	transact func(ctx context.Context, work func(Tx) (bool, error)) error
	exec     func(ctx context.Context, tx Tx, statement string, args ...any) (rows int64, err error)
	query    func(ctx context.Context, tx Tx, query string, args ...any) ([]byte, error)
	inboxSQL
}

// inboxSQL has the hand-written statements. They use the inbox's own table.
type inboxSQL struct {
	mark                    func(hashes [][]byte) (statement string, args []any)
	writeResult, readResult string
}

var postgresInboxSQL = inboxSQL{
	mark: func(hashes [][]byte) (string, []any) {
		if len(hashes) == 1 {
			return `INSERT INTO dedup_inbox (key_hash) VALUES ($1) ON CONFLICT DO NOTHING`, []any{hashes[0]}
		}
		return `INSERT INTO dedup_inbox (key_hash) SELECT unnest($1::bytea[]) ON CONFLICT DO NOTHING`, []any{hashes}
	},
	writeResult: `UPDATE dedup_inbox SET result = $1 WHERE key_hash = $2`,
	readResult:  `SELECT result FROM dedup_inbox WHERE key_hash = $1`,
}

var mysqlInboxSQL = inboxSQL{
	mark: func(hashes [][]byte) (string, []any) {
		const row = `(?, UTC_TIMESTAMP(6), '')`
		args := make([]any, len(hashes))
		for i, hash := range hashes {
			args[i] = hash
		}
		return `INSERT IGNORE INTO dedup_inbox (key_hash, claimed_at, claim_id) VALUES ` + row + strings.Repeat(","+row, len(hashes)-1), args
	},
	writeResult: `UPDATE dedup_inbox SET result = ? WHERE key_hash = ?`,
	readResult:  `SELECT result FROM dedup_inbox WHERE key_hash = ?`,
}

func throughSQL(db *sql.DB, box *inbox.Inbox[*sql.Tx], statements inboxSQL) inboxDriver[*sql.Tx] {
	return inboxDriver[*sql.Tx]{
		box: box, inboxSQL: statements,
		transact: func(ctx context.Context, work func(*sql.Tx) (bool, error)) error {
			tx, err := db.BeginTx(ctx, nil)
			if err != nil {
				return err
			}
			defer func() { _ = tx.Rollback() }()
			if commit, err := work(tx); !commit || err != nil {
				return err
			}
			return tx.Commit()
		},
		exec: func(ctx context.Context, tx *sql.Tx, statement string, args ...any) (int64, error) {
			outcome, err := tx.ExecContext(ctx, statement, args...)
			if err != nil {
				return 0, err
			}
			return outcome.RowsAffected()
		},
		query: func(ctx context.Context, tx *sql.Tx, query string, args ...any) (value []byte, err error) {
			err = tx.QueryRowContext(ctx, query, args...).Scan(&value)
			return value, err
		},
	}
}

func throughPgx(pool *pgxpool.Pool) inboxDriver[pgx.Tx] {
	return inboxDriver[pgx.Tx]{
		box: inbox.Pgx(pool), inboxSQL: postgresInboxSQL,
		transact: func(ctx context.Context, work func(pgx.Tx) (bool, error)) error {
			tx, err := pool.Begin(ctx)
			if err != nil {
				return err
			}
			defer func() { _ = tx.Rollback(ctx) }()
			if commit, err := work(tx); !commit || err != nil {
				return err
			}
			return tx.Commit(ctx)
		},
		exec: func(ctx context.Context, tx pgx.Tx, statement string, args ...any) (int64, error) {
			tag, err := tx.Exec(ctx, statement, args...)
			return tag.RowsAffected(), err
		},
		query: func(ctx context.Context, tx pgx.Tx, query string, args ...any) (value []byte, err error) {
			err = tx.QueryRow(ctx, query, args...).Scan(&value)
			return value, err
		},
	}
}

// An inboxCase is OnceBatch if it has several keys, Do if it has a result, and otherwise Once.
type inboxCase struct {
	name   string
	keys   int
	result []byte
}

var inboxCases = []inboxCase{
	{"Once", 1, nil},
	{"Do-100KB", 1, make([]byte, 100_000)},
	{"OnceBatch-1000", 1000, nil},
}

func (c inboxCase) keysOf(key string) []string {
	keys := make([]string, c.keys)
	for i := range keys {
		keys[i] = fmt.Sprint(key, "-", i)
	}
	return keys
}

// order is the work of each transaction.
func (d inboxDriver[Tx]) order(ctx context.Context, tx Tx) error {
	return errOf(d.exec(ctx, tx, `INSERT INTO orders VALUES ('tea')`))
}

// byHand only counts the new keys of a batch, and so does less than OnceBatch, which says which they are.
func (d inboxDriver[Tx]) byHand(ctx context.Context, c inboxCase, keys []string) error {
	hashes := make([][]byte, len(keys))
	for i, key := range keys {
		hash := sha256.Sum256([]byte(key))
		hashes[i] = hash[:]
	}
	return d.transact(ctx, func(tx Tx) (bool, error) {
		statement, args := d.mark(hashes)
		marked, err := d.exec(ctx, tx, statement, args...)
		switch {
		case err != nil:
			return false, err
		case marked == 0 && c.result != nil:
			return false, errOf(d.query(ctx, tx, d.readResult, hashes[0]))
		case marked == 0:
			return false, nil
		}
		if err := d.order(ctx, tx); err != nil || c.result == nil {
			return true, err
		}
		return true, errOf(d.exec(ctx, tx, d.writeResult, c.result, hashes[0]))
	})
}

func (d inboxDriver[Tx]) byInbox(ctx context.Context, c inboxCase, keys []string) error {
	order := func(ctx context.Context) error { return d.order(ctx, d.box.Tx(ctx)) }
	switch {
	case c.result != nil:
		return errOf(inbox.Do(ctx, d.box, keys[0], func(ctx context.Context, _ Tx) ([]byte, error) { return c.result, order(ctx) }))
	case len(keys) > 1:
		return errOf(d.box.OnceBatch(ctx, keys, func(ctx context.Context, _ dedup.Batch) error { return order(ctx) }))
	}
	return errOf(d.box.Once(ctx, keys[0], order))
}

// compare times a lone caller, on fresh keys and on duplicates.
func (d inboxDriver[Tx]) compare(b *testing.B, cases []inboxCase) {
	run := func(statement string) {
		must(b, d.transact(b.Context(), func(tx Tx) (bool, error) { return true, errOf(d.exec(b.Context(), tx, statement)) }))
	}
	must(b, d.box.CreateTable(b.Context()))
	run(`CREATE TABLE IF NOT EXISTS orders (item text)`)
	for _, c := range cases {
		b.Run(c.name+"/first", func(b *testing.B) {
			f := field{b: b, mostCallers: 1, reset: func() { run(`TRUNCATE dedup_inbox`) }}
			f.add("by hand", func(ctx context.Context, key string) error { return d.byHand(ctx, c, c.keysOf(key)) })
			f.add("inbox", func(ctx context.Context, key string) error { return d.byInbox(ctx, c, c.keysOf(key)) })
			f.compare()
		})
		b.Run(c.name+"/duplicate", func(b *testing.B) {
			keys := c.keysOf(c.name)
			must(b, d.byInbox(b.Context(), c, keys))
			f := field{b: b, mostCallers: 1}
			f.add("by hand", func(ctx context.Context, _ string) error { return d.byHand(ctx, c, keys) })
			f.add("inbox", func(ctx context.Context, _ string) error { return d.byInbox(ctx, c, keys) })
			f.compare()
		})
	}
}

func BenchmarkInboxOnPostgres(b *testing.B) {
	url := testserver.PostgresAt(testserver.StartPostgres(b, testserver.Options{}).Addr)
	b.Run("pgx", func(b *testing.B) {
		pool, err := pgxpool.New(b.Context(), url)
		must(b, err)
		defer pool.Close()
		throughPgx(pool).compare(b, inboxCases)
	})
	b.Run("sql", func(b *testing.B) {
		db := poolOf(b, "pgx", url)
		defer db.Close()
		throughSQL(db, inbox.SQL(db), postgresInboxSQL).compare(b, inboxCases[:1])
	})
}

func BenchmarkInboxOnMySQL(b *testing.B) {
	dsn := testserver.MySQLDSN(testserver.StartMySQL(b, testserver.Options{}).Addr)
	// The first parameter saves the hand-written way round trips, and the second the inbox.
	b.Run("tuned", func(b *testing.B) {
		db := poolOf(b, "mysql", dsn+"?interpolateParams=true&multiStatements=true")
		defer db.Close()
		throughSQL(db, inbox.MySQL(db), mysqlInboxSQL).compare(b, inboxCases)
	})
	b.Run("default", func(b *testing.B) {
		db := poolOf(b, "mysql", dsn)
		defer db.Close()
		throughSQL(db, inbox.MySQL(db), mysqlInboxSQL).compare(b, inboxCases[:2])
	})
}
