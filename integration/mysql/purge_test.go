package mysql_test

import (
	"bytes"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/dedup/dedup/backend/mysql"
	"github.com/dedup/dedup/integration/testserver"
)

// Beside a snapshot, to go back to the start of the index means to walk over every row that was deleted.
// A row that appears there shows when the purger does so: only after it has deleted all the others.
func TestPurgeGoesThroughTheRowsOnce(t *testing.T) {
	t.Parallel()
	s := startSite(t)
	// Half of the rows have one expiry, as released keys do.
	s.exec(mysql.Schema() + `INSERT INTO dedup_records
		SELECT seq, 'v', TIMESTAMP'2000-01-01 00:00:00' + INTERVAL (seq % 2) * seq * 1000 MICROSECOND FROM ` + testserver.MySQLSeries(3200))
	plant := sync.OnceFunc(func() {
		_, _ = s.admin.Exec(`INSERT INTO dedup_records VALUES ('latecomer', 'v', '1999-01-01')`) // a failure shows in the count
	})
	var rowsAtReturn atomic.Int64
	proxy := testserver.NewProxy(t, s.addr)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("DELETE dedup_records")) {
			plant()
		}
		if bytes.Contains(request, []byte("latecomer")) {
			var rows int64
			_ = s.admin.QueryRow(`SELECT count(*) FROM dedup_records WHERE value = 'v'`).Scan(&rows) // as above
			rowsAtReturn.Store(rows)
		}
		return request
	})
	s.via(proxy.Addr).open()
	s.await("the purge", `SELECT count(*) = 0 FROM dedup_records`)
	if rows := rowsAtReturn.Load(); rows != 1 {
		t.Errorf("the purger went back to the start with %d rows left, want 1", rows)
	}
}
