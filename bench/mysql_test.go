package bench

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/mysql"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A mysqlField has a server of its own, a Guard, and what the hand-written way needs. That is the same table,
// as many connections, and prepared statements, which take one round trip. Each turn starts with empty tables.
type mysqlField struct {
	field
	addr                   string
	guard                  *dedup.Guard
	db                     *sql.DB
	insert, update, lookUp *sql.Stmt
}

func onMySQL(b *testing.B, delay time.Duration) *mysqlField {
	addr := testserver.Away(b, testserver.StartMySQL(b, testserver.Options{}).Addr, delay)
	f := &mysqlField{field: field{b: b}, addr: addr, guard: storetest.Open(b, testserver.MySQLAt(addr))}
	db := poolOf(b, "mysql", testserver.MySQLDSN(addr))
	f.db = db
	must(b, errOf(db.ExecContext(b.Context(), `CREATE TABLE locks LIKE dedup_records`)))
	f.insert = prepare(b, db, `INSERT INTO locks VALUES (?, ?, UTC_TIMESTAMP(6) + INTERVAL 1 MINUTE)`)
	f.update = prepare(b, db, `UPDATE locks SET value = ?, expires_at = UTC_TIMESTAMP(6) + INTERVAL 1 DAY WHERE record_key = ? AND value = ?`)
	f.lookUp = prepare(b, db, `SELECT value FROM locks WHERE record_key = ?`)
	f.reset = func() {
		must(b, errOf(db.ExecContext(b.Context(), `TRUNCATE locks`)))
		must(b, errOf(db.ExecContext(b.Context(), `TRUNCATE dedup_records`)))
	}
	return f
}

// poolOf returns a pool for the caller to close. A cleanup would come after its server has gone.
func poolOf(b *testing.B, driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	must(b, err)
	db.SetMaxOpenConns(10)
	db.SetMaxIdleConns(10)
	return db
}

// prepare returns a statement that ends with its pool.
func prepare(b *testing.B, db *sql.DB, query string) *sql.Stmt {
	statement, err := db.PrepareContext(b.Context(), query)
	must(b, err)
	return statement
}

// doByHand stores outcome under a fresh key, and reads what a taken key has.
func (f *mysqlField) doByHand(outcome []byte) call {
	return func(ctx context.Context, key string) error {
		me := owner()
		_, err := f.insert.ExecContext(ctx, key, me)
		if errors.Is(err, &gomysql.MySQLError{Number: 1062}) {
			return f.lookUp.QueryRowContext(ctx, key).Scan(new([]byte))
		}
		if err != nil {
			return err
		}
		return errOf(f.update.ExecContext(ctx, outcome, key, me))
	}
}

func doOrReplay(g *dedup.Guard, outcome []byte) call {
	return func(ctx context.Context, key string) error {
		r, err := dedup.Do(ctx, g, key, func(context.Context) ([]byte, error) { return outcome, nil })
		return expect(len(r.Value) == len(outcome) && r.RecordErr == nil, err)
	}
}

// addWithRepeats gives a percentage of the calls a key that work has done before.
func (f *mysqlField) addWithRepeats(name string, percent int, work call) {
	taken := make([]string, 5*percent)
	for i := range taken {
		taken[i] = fmt.Sprint("taken-", i)
		must(f.b, work(f.b.Context(), taken[i]))
	}
	f.add(name, func(ctx context.Context, key string) error {
		if rand.N(100) < percent {
			key = taken[rand.N(len(taken))]
		}
		return work(ctx, key)
	})
}

func BenchmarkMySQLAcquire(b *testing.B) {
	for _, link := range []struct {
		name  string
		delay time.Duration
	}{{"direct", 0}, {"5ms", 5 * time.Millisecond}} {
		b.Run(link.name, func(b *testing.B) {
			f := onMySQL(b, link.delay)
			defer f.db.Close()
			f.add("INSERT", func(ctx context.Context, key string) error { return errOf(f.insert.ExecContext(ctx, key, owner())) })
			f.add("Acquire", acquire(f.guard))
			f.compare()
		})
	}
}

func BenchmarkMySQLDo(b *testing.B) {
	for _, c := range []struct {
		name                       string
		size, repeats, mostCallers int // repeats is a percentage
		delay                      time.Duration
	}{
		{name: "first", size: len(result)},
		{name: "100KB", size: 100_000, mostCallers: 1},
		{name: "replay", size: len(result), repeats: 100},
		{name: "mixed", size: len(result), repeats: 3},
		{name: "mixed-5ms", size: len(result), repeats: 3, mostCallers: 1, delay: 5 * time.Millisecond},
	} {
		b.Run(c.name, func(b *testing.B) {
			f := onMySQL(b, c.delay)
			defer f.db.Close()
			f.mostCallers = c.mostCallers
			if c.repeats > 0 {
				f.reset = nil
			}
			outcome := make([]byte, c.size)
			f.addWithRepeats("INSERT, then UPDATE or SELECT", c.repeats, f.doByHand(outcome))
			f.addWithRepeats("Do", c.repeats, doOrReplay(f.guard, outcome))
			if c.repeats == 0 {
				db := poolOf(b, "mysql", testserver.MySQLDSN(f.addr)+"?multiStatements=true")
				defer db.Close()
				borrowed := mysql.New(db, mysql.Options{})
				defer borrowed.Close()
				f.add("Do, through mysql.New", doOrReplay(storetest.New(b, borrowed), outcome))
			}
			f.compare()
		})
	}
}
