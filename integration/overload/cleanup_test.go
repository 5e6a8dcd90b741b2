package overload

import (
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	gozk "github.com/go-zookeeper/zk"
	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// Callers take short locks as fast as they can, and leave them to expire.
func TestCleanUpKeepsUp(t *testing.T) {
	needsLong(t)
	t.Run("zk", func(t *testing.T) {
		addr := testserver.StartZooKeeper(t, 1, testserver.Options{}).Hosts()
		s := &site{T: t, g: storetest.Open(t, "zk://"+addr)}
		s.abandonLocks(128, nodeCounter(t, addr))
	})
	for _, beside := range []string{"alone", "snapshot"} {
		t.Run("mysql/"+beside, func(t *testing.T) {
			addr := testserver.StartMySQL(t, testserver.Options{}).Addr
			s := &site{T: t, g: storetest.Open(t, testserver.MySQLAt(addr))}
			s.abandonLocks(256, rowCounter(t, "mysql", testserver.MySQLDSN(addr), beside == "snapshot"))
		})
		t.Run("postgres/"+beside, func(t *testing.T) {
			url := testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr)
			s := &site{T: t, g: storetest.Open(t, url)}
			s.abandonLocks(256, rowCounter(t, "pgx", url, beside == "snapshot"))
		})
	}
}

// abandonLocks fails the test if the server comes to hold more than the locks of the last few seconds.
func (s *site) abandonLocks(callers int, countRecords func() int) {
	const (
		samples, sampleEvery = 4, 8 * time.Second
		// An SQL store pauses for up to 7.5 s between two purges, and a lock lives for one.
		allowed = 12 * time.Second
		// ZooKeeper's sweeper lets about this many gather before it holds claims back.
		slack = 65_000
	)
	var (
		lost           = s.keepLocks()
		offered, taken atomic.Int64
		stop           atomic.Bool
		wg             sync.WaitGroup
	)
	began := time.Now()
	for range callers {
		wg.Go(func() {
			for !stop.Load() {
				_, err := s.g.Acquire(s.Context(), "lock"+strconv.FormatInt(offered.Add(1), 10), dedup.TTL(time.Second))
				if err == nil {
					taken.Add(1)
				} else if !errors.Is(err, dedup.ErrUnavailable) {
					s.Errorf("Acquire = %v", err)
					return
				}
			}
		})
	}
	halt := func() {
		stop.Store(true)
		wg.Wait()
	}
	defer halt()
	var held []int
	for i := range samples {
		time.Sleep(time.Until(began.Add(time.Duration(i+1) * sampleEvery)))
		held = append(held, countRecords())
	}
	halt()
	perSecond := float64(taken.Load()) / time.Since(began).Seconds()
	s.Logf("RESULT %.0f locks/s, %d refused; records held, every %v: %v; %s", perSecond, offered.Load()-taken.Load(), sampleEvery, held, lost())
	if limit := max(int(perSecond*allowed.Seconds()), 2*slack); slices.Max(held[samples/2:]) > limit {
		s.Errorf("the server held more than %d records", limit)
	}
}

func nodeCounter(t *testing.T, addr string) func() int {
	conn, _, err := gozk.Connect([]string{addr}, 10*time.Second, gozk.WithLogger(log.New(io.Discard, "", 0)))
	storetest.Must(t, err)
	t.Cleanup(conn.Close)
	return func() int {
		var nodes atomic.Int32
		var wg sync.WaitGroup
		for shard := range 256 {
			wg.Go(func() {
				_, stat, err := conn.Exists(fmt.Sprintf("/dedup/%02x", shard))
				if err != nil {
					t.Error(err)
					return
				}
				nodes.Add(stat.NumChildren)
			})
		}
		wg.Wait()
		return int(nodes.Load())
	}
}

// rowCounter can also hold a snapshot open until the test ends, as a backup does.
func rowCounter(t *testing.T, driver, source string, holdSnapshot bool) func() int {
	// Through the index of expiry, a count beside a snapshot can be slower than the table grows.
	const count = `SELECT count(value) FROM dedup_records`
	db, err := sql.Open(driver, source)
	storetest.Must(t, err)
	t.Cleanup(func() { _ = db.Close() })
	if holdSnapshot {
		backup, err := db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true})
		storetest.Must(t, err)
		storetest.Must(t, backup.QueryRow(count).Scan(new(int)))
	}
	return func() (rows int) {
		storetest.Must(t, db.QueryRow(count).Scan(&rows))
		return rows
	}
}
