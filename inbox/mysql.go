package inbox

import (
	"context"
	"database/sql"
	_ "embed"
	"encoding/hex"
	"fmt"
	"strings"
	"sync/atomic"
	"time"
)

//go:embed mysql.sql
var mysqlSchema string

// MySQLSchema is [Schema] for MySQL and MariaDB.
func MySQLSchema() string { return mysqlSchema }

// MySQL returns the inbox in a MySQL or MariaDB database, which db reaches through github.com/go-sql-driver/mysql.
// The tables that the work writes to must be InnoDB's, as the inbox's is, or they do not roll back with the mark.
//
// With multiStatements=true in the pool's DSN, a call takes three round trips fewer.
func MySQL(db *sql.DB) *Inbox[*sql.Tx] {
	return newInbox(&mysql{sqlDatabase: sqlDatabase{db}}, refuseDrivers(db, errNotMySQL, "github.com/jackc/pgx", "github.com/lib/pq"))
}

// mysql is the table in MySQL.
//
// Its statements have their bytes as hexadecimal literals, since the driver would spend a round trip on preparing
// one with parameters.
type mysql struct {
	sqlDatabase
	commits commits

	// These are learned from the server, and are nil until then.
	joinsStatements atomic.Pointer[bool]   // a request may have several statements
	semiSyncSwitch  atomic.Pointer[string] // the name of the variable that turns semi-synchronous replication on
}

// classicPlan is for each statement that locks the rows that it reads. MySQL's hypergraph optimizer may
// scan a small table despite STRAIGHT_JOIN and FORCE INDEX, and lock other keys. MariaDB ignores the hint.
const classicPlan = `/*+ SET_VAR(optimizer_switch = 'hypergraph_optimizer=off') */`

func literal(data []byte) string { return `x'` + hex.EncodeToString(data) + `'` }

// hasHash is the condition that finds one mark.
func hasHash(hash []byte) string { return `key_hash = ` + literal(hash) }

// eachRow runs a query. It scans each row into columns, and then calls see.
func eachRow(ctx context.Context, tx *sql.Tx, query string, columns []any, see func()) error {
	rows, err := tx.QueryContext(ctx, query)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := rows.Scan(columns...); err != nil {
			return err
		}
		see()
	}
	return rows.Err()
}

// keepsFingerprints has nothing to ask. Every claim here writes that column.
func (*mysql) keepsFingerprints(context.Context, *sql.Tx) (bool, error) { return true, nil }

// readFingerprint asks for the lock that the claim has already, since the mark may be newer than the caller's snapshot.
func (m *mysql) readFingerprint(ctx context.Context, tx *sql.Tx, hash []byte) (column []byte, err error) {
	err = m.queryRow(ctx, tx, `SELECT `+classicPlan+` fingerprint FROM `+marksOf(hash)+` LOCK IN SHARE MODE`).Scan(&column)
	return column, err
}

// writeResult encodes the result straight into its statement, since each copy of a large one shows in the call's time.
func (m *mysql) writeResult(ctx context.Context, tx *sql.Tx, hash, result []byte) error {
	before, after := `UPDATE `+classicPlan+` dedup_inbox SET result = x'`, `' WHERE `+hasHash(hash)
	var statement strings.Builder
	statement.Grow(len(before) + hex.EncodedLen(len(result)) + len(after))
	statement.WriteString(before)
	_, _ = hex.NewEncoder(&statement).Write(result) // a Builder never fails
	statement.WriteString(after)
	_, err := m.exec(ctx, tx, statement.String())
	return err
}

func (m *mysql) readResult(ctx context.Context, tx *sql.Tx, hash []byte) (s stored, err error) {
	err = m.queryRow(ctx, tx, `SELECT fingerprint, result FROM `+marksOf(hash)).Scan(&s.fingerprint, &s.result)
	return s, err
}

// alone runs do in a transaction that is rolled back unless do commits it. The level is fixed, since
// a read under READ UNCOMMITTED would see running work, and one under SERIALIZABLE would wait for it.
func (m *mysql) alone(ctx context.Context, do func(*sql.Tx) error) (err error) {
	tx, end, err := m.beginWith(ctx, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
	if err != nil {
		return err
	}
	end = m.commits.inBackground(tx, end)
	defer func() { end(codeOf(err) == readOnly) }()
	return do(tx)
}

func (m *mysql) peek(ctx context.Context, hash []byte) (s stored, err error) {
	err = m.alone(ctx, func(tx *sql.Tx) (err error) {
		s, err = m.readResult(ctx, tx, hash)
		return err
	})
	return s, err
}

func (m *mysql) ping(ctx context.Context) error {
	if err := m.commits.awaitAbandoned(ctx, m.db); err != nil {
		return err
	}
	return m.alone(ctx, func(tx *sql.Tx) error {
		if err := m.writeScratchMark(ctx, tx); err != nil {
			return err
		}
		awaits, err := m.awaitsStandby(ctx, tx)
		if err != nil || !awaits {
			return err
		}
		return m.commits.run(ctx, tx)
	})
}

func (m *mysql) create(ctx context.Context) error {
	return m.alone(ctx, func(tx *sql.Tx) error {
		// IF NOT EXISTS needs the right to create also where the table exists.
		_, err := tx.ExecContext(ctx, `DO (SELECT 1 FROM dedup_inbox WHERE FALSE)`)
		if mysqlNumberOf(err) == "1146" {
			_, err = tx.ExecContext(ctx, mysqlSchema) // which commits by itself
		}
		return err
	})
}

func (m *mysql) purge(ctx context.Context, retention time.Duration) (purged int64, err error) {
	if err := m.commits.awaitAbandoned(ctx, m.db); err != nil {
		return 0, err
	}
	err = m.alone(ctx, func(tx *sql.Tx) error {
		var hash, hashes []byte
		err := eachRow(ctx, tx, fmt.Sprintf(`SELECT `+classicPlan+` key_hash FROM dedup_inbox FORCE INDEX (dedup_inbox_claimed_at)
			WHERE claimed_at < UTC_TIMESTAMP(6) - INTERVAL %d MICROSECOND ORDER BY claimed_at LIMIT %d FOR UPDATE SKIP LOCKED`, retention.Microseconds(), purgeBatch),
			[]any{&hash}, func() { hashes = append(hashes, hash...) })
		if err != nil || hashes == nil {
			return err
		}
		rows, err := m.exec(ctx, tx, `DELETE `+classicPlan+` dedup_inbox FROM `+marksOf(hashes))
		if err != nil {
			return err
		}
		if err := m.commits.run(ctx, tx); err != nil {
			return err
		}
		purged = rows
		return nil
	})
	return purged, err
}

func (*mysql) misuse(err error) error {
	if postgresCodeOf(err) != "" {
		return errNotMySQL
	}
	return nil
}
