package bench

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func BenchmarkMySQLAcquire(b *testing.B) {
	b.Run("direct", func(b *testing.B) { onMySQL(b, 0) })
	b.Run("5ms", func(b *testing.B) { onMySQL(b, 5*time.Millisecond) })
}

// onMySQL gives the peer the same table, as many connections, and a prepared statement, which
// takes one round trip. Each turn starts with empty tables.
func onMySQL(b *testing.B, delay time.Duration) {
	addr := testserver.Away(b, testserver.StartMySQL(b, testserver.Options{}).Addr, delay)
	g := storetest.Open(b, testserver.MySQLAt(addr))
	db, err := sql.Open("mysql", testserver.MySQLDSN(addr))
	must(b, err)
	defer db.Close()
	db.SetMaxOpenConns(10)
	db.SetMaxIdleConns(10)
	must(b, errOf(db.ExecContext(b.Context(), `CREATE TABLE locks LIKE dedup_records`)))
	insert, err := db.PrepareContext(b.Context(), `INSERT INTO locks VALUES (?, ?, UTC_TIMESTAMP(6) + INTERVAL 1 MINUTE)`)
	must(b, err)
	defer insert.Close()

	f := field{b: b, reset: func() {
		must(b, errOf(db.ExecContext(b.Context(), `TRUNCATE locks`)))
		must(b, errOf(db.ExecContext(b.Context(), `TRUNCATE dedup_records`)))
	}}
	f.add("INSERT", func(ctx context.Context, key string) error { return errOf(insert.ExecContext(ctx, key, owner())) })
	f.add("Acquire", acquire(g))
	f.compare()
}
