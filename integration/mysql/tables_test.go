package mysql_test

import (
	"bytes"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/mysql"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func manyStartAtOnce(s *site) {
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			store, err := backend.Open(s.Context(), s.url())
			if err == nil {
				err = store.Close()
			}
			if err != nil {
				s.Error(err)
			}
		})
	}
	wg.Wait()
}

// This is format version 1 as docs/internals/storage-format.md gives it. Never change it to make a test pass.
func goldenTablesWithoutTheRightToCreate(s *site) {
	s.exec(`CREATE USER app IDENTIFIED BY 'it''s \\ @/?'; GRANT SELECT ON ` + s.database + `.* TO app`)
	url := strings.Replace(s.url(), "dedup:secret", "app:it's%20%5C%20%40%2F%3F", 1)
	storetest.OpenFails(s.T, dedup.ErrUnavailable, map[string]string{url + "&timeout=1m": "creating the tables dedup_records and dedup_fences: Error 1142"})

	s.exec(`CREATE TABLE dedup_records (record_key VARBINARY(200) PRIMARY KEY, value MEDIUMBLOB, expires_at DATETIME(6) NOT NULL);
		CREATE TABLE dedup_fences (slot INT PRIMARY KEY, fence BIGINT NOT NULL);
		INSERT INTO dedup_records VALUES ('k', 'v', UTC_TIMESTAMP() + INTERVAL 1 HOUR), ('released', NULL, '2000-01-01');
		INSERT INTO dedup_fences VALUES (861, 9000000000000000);
		REVOKE SELECT ON ` + s.database + `.* FROM app;
		GRANT SELECT, INSERT, UPDATE, DELETE ON dedup_records TO app;
		GRANT SELECT, INSERT, UPDATE ON dedup_fences TO app`)
	store := storetest.OpenStore(s.T, url)
	if current, err := store.Swap(s.Context(), "k", value, []byte("w"), time.Hour); string(current) != "w" {
		s.Errorf("Swap = %q, %v", current, err)
	}
	if fence, err := store.Fence(s.Context(), "k", []byte("w")); fence != 9000000000000001 {
		s.Errorf("Fence = %d, %v", fence, err)
	}
	s.wantRecord(store, "released", "")
	s.await("the purge", `SELECT count(*) = 1 FROM dedup_records`)
	s.exec(`REVOKE DELETE ON dedup_records FROM app`)
	wantFinding(s.T, store, "expired rows cannot be deleted", true)
}

func unsafeTablesAreRefused(s *site) {
	for change, flaw := range map[string]string{
		"dedup_records ENGINE = MyISAM":                                            "dedup_records is myisam and must be innodb",
		"dedup_records MODIFY record_key VARCHAR(200)":                             "record_key is varchar(200) primary key and must be varbinary(200)",
		"dedup_records MODIFY record_key VARBINARY(20)":                            "record_key is varbinary(20) primary key",
		"dedup_records DROP PRIMARY KEY":                                           "record_key is varbinary(200) and must be varbinary(200) primary key",
		"dedup_records DROP PRIMARY KEY, ADD PRIMARY KEY (record_key, expires_at)": "is record_key,expires_at and must be record_key",
		"dedup_records DROP PRIMARY KEY, ADD PRIMARY KEY (record_key(8))":          "is record_key(8) and must be record_key",
		"dedup_fences DROP PRIMARY KEY, ADD PRIMARY KEY (slot, fence)":             "is slot,fence and must be slot",
		"dedup_records MODIFY value BLOB":                                          "value is blob",
		"dedup_records MODIFY expires_at DATETIME":                                 "expires_at is datetime and",
		"dedup_records MODIFY expires_at TIMESTAMP(6)":                             "expires_at is timestamp(6)",
		"dedup_fences ENGINE = MEMORY":                                             "dedup_fences is memory",
		"dedup_fences RENAME COLUMN fence TO last_fence":                           "dedup_fences.fence is missing",
	} {
		s.exec(`DROP TABLE IF EXISTS dedup_records, dedup_fences;` + mysql.Schema())
		running := s.open()
		s.exec(`ALTER TABLE ` + change)
		wantFinding(s.T, running, flaw, true)
		must(s.T, running.Close())
		storetest.OpenFails(s.T, dedup.ErrUnavailable, map[string]string{s.url() + "&timeout=1m": flaw})
	}
}

func tablesWorkInOracleMode(s *site) {
	needsMariaDB(s.T, "sql_mode=ORACLE")
	db := s.pool("sql_mode=ORACLE")
	store := s.borrow(db)
	batchtest.ActsInOrder(s.T, batchtest.To(store))
	batchtest.PatchesActInOrder(s.T, batchtest.To(store))
	if findings, err := store.Audit(s.Context()); len(findings) != 1 || findings[0].Severe || err != nil {
		s.Errorf("Audit = %v, %v", findings, err)
	}
	s.exec(`DELETE FROM dedup_records; ALTER TABLE dedup_records DROP PRIMARY KEY, ADD PRIMARY KEY (record_key(8))`)
	wantFinding(s.T, store, "is record_key(8) and must be record_key", true)
}

func tablesAreCreatedAgain(s *site) {
	store := s.open()
	s.exec(`DROP TABLE dedup_records`)
	s.wantRecord(store, "k", "")
}

func similarKeysStayApart(s *site) {
	store, long := s.open(), strings.Repeat("k", 199)
	for _, key := range []string{"key", "KEY", "kEy", long + "a", long + "b", "1", "01", "1.0", "1e0"} {
		if current, err := store.Create(s.Context(), key, []byte(key), time.Hour); string(current) != key {
			s.Errorf("Create(%q) = %q, %v", key, current, err)
		}
	}
	for _, other := range []string{"KEY", "key ", "key\x00"} {
		if current, err := store.Delete(s.Context(), "key", []byte(other)); string(current) != "key" {
			s.Errorf("Delete of %q = %q, %v", other, current, err)
		}
		s.wantRecord(store, "key", "key")
	}
}

func purgeTakesAllButLiveRecords(s *site) {
	db := s.pool(awkward)
	store := s.borrow(db)
	must(s.T, errOf(store.Create(s.Context(), "lasting", value, time.Hour)))
	s.exec(`INSERT INTO dedup_records SELECT seq, 'v', UTC_TIMESTAMP() FROM ` + testserver.MySQLSeries(12000) + `;
		INSERT INTO dedup_records VALUES ('it''s \\', 'v', '1999-01-01'), ('locked', 'v', '1999-01-01')`)
	rival := s.begin(`SELECT * FROM dedup_records WHERE record_key = 'locked' FOR UPDATE`)
	s.await("the purge", `SELECT count(*) = 2 FROM dedup_records`)
	must(s.T, rival.Rollback())
	s.wantRecord(store, "lasting", "v")
	must(s.T, errors.Join(store.Close(), db.Ping()))
}

func purgeSparesANewRecord(s *site) {
	s.exec(mysql.Schema() + `INSERT INTO dedup_records VALUES ('reused', 'old', '2000-01-01'), ('expired', 'v', '2000-01-01')`)
	proxy := testserver.NewProxy(s.T, s.addr)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("DELETE")) { // the purger has picked its rows
			_, _ = s.admin.Exec(`UPDATE dedup_records SET value = 'new', expires_at = '2999-01-01' WHERE record_key = 'reused'`)
		}
		return request
	})
	store := s.via(proxy.Addr).open()
	s.await("the purge", `SELECT count(*) = 0 FROM dedup_records WHERE record_key = 'expired'`)
	s.wantRecord(store, "reused", "new")
}

func fencesRise(s *site) {
	store := s.open()
	must(s.T, errOf(store.Create(s.Context(), "k", value, time.Hour)))
	var last uint64
	for _, mishap := range []string{`DO 0`, `DELETE FROM dedup_fences`, `UPDATE dedup_fences SET fence = 1`, `UPDATE dedup_fences SET fence = 2 * fence`, `DO 0`} {
		s.exec(mishap)
		fence, err := store.Fence(s.Context(), "k", value)
		if fence <= last {
			s.Errorf("after %s and the fence %d, Fence = %d, %v", mishap, last, fence, err)
		}
		last = fence
	}
}
