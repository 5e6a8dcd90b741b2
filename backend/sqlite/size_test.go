package sqlite

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/testnet"
)

// creates returns a batch whose records last for a second.
func creates(prefix string, count, size int) []*storekit.Op {
	ops := make([]*storekit.Op, count)
	for i := range ops {
		ops[i] = &storekit.Op{Kind: storekit.Create, Key: fmt.Sprint(prefix, "-", i), Value: bytes.Repeat([]byte("v"), size), TTL: time.Second}
	}
	return ops
}

func TestThePurgeKeepsUpWithAnyLoad(t *testing.T) {
	t.Parallel()
	for _, load := range []struct{ batch, size int }{{1, 50}, {maxBatch, 50}, {2, backend.MaxValue}} {
		var clock testClock
		path := newPath(t)
		s := openWith(t, path, clock.now)
		s.endPurge() // so that the batches must do it all
		file := outsider(t, path, "")
		var early, pages int
		for round := range 16 {
			must(t, s.send(t.Context(), creates(fmt.Sprint(round), load.batch, load.size)))
			clock.step(2 * time.Second)
			must(t, errOf(fmt.Sscan(dump(t, file, "PRAGMA page_count"), &pages)))
			if round == 3 {
				early = pages
			}
		}
		if rows := dump(t, file, "SELECT count(*) FROM dedup_records"); rows != fmt.Sprint(load.batch) || pages > early*5/4 {
			t.Errorf("%+v: %s rows are left, and the file has grown from %d to %d pages", load, rows, early, pages)
		}
	}
}

func TestAnIdleStorePurgesOnlyWhatHasExpired(t *testing.T) {
	t.Parallel()
	var clock testClock
	path := newPath(t)
	s := openWith(t, path, clock.now)
	must(t, s.send(t.Context(), creates("old", 3*idlePurgeRows, 50)))
	must(t, errOf(s.Create(t.Context(), "live", mine, time.Hour)))
	must(t, errOf(s.Create(t.Context(), "tasks/1", mine, backend.Forever)))
	clock.step(time.Hour)
	file := outsider(t, path, "")
	testnet.Eventually(t, "the purge", func() error {
		if keys := dump(t, file, "SELECT key FROM dedup_records ORDER BY key"); keys != "live\ntasks/1" {
			return fmt.Errorf("the keys are %.50q", keys)
		}
		return nil
	})
}

// Otherwise a replay would fail on a full disk.
func TestABatchThatChangesNothingPurgesNothing(t *testing.T) {
	t.Parallel()
	var clock testClock
	path := newPath(t)
	s := openWith(t, path, clock.now)
	s.endPurge()
	must(t, errOf(s.Create(t.Context(), "live", mine, time.Hour)))
	must(t, errOf(s.Create(t.Context(), "expired", mine, time.Second)))
	clock.step(time.Minute)
	must(t, errOf(s.Create(t.Context(), "live", theirs, time.Hour)))
	wantValue(t, s, "live", mine)
	if rows := dump(t, outsider(t, path, ""), "SELECT count(*) FROM dedup_records"); rows != "2" {
		t.Errorf("%s rows are left", rows)
	}
}

func TestAPurgeOfLargeValuesIsShort(t *testing.T) {
	t.Parallel()
	var clock testClock
	s := openWith(t, newPath(t), clock.now)
	s.endPurge()
	must(t, s.send(t.Context(), creates("large", 10, backend.MaxValue)))
	clock.step(time.Hour)
	for _, want := range []bool{true, false} {
		if _, more := s.db.purgeStep(t.Context(), struct{}{}, 1); more != want {
			t.Errorf("more = %v", more)
		}
	}
}

func TestTheWALStaysBoundedUnderSeveralWriters(t *testing.T) {
	t.Parallel()
	const writers, bytesEach = 4, 16 << 20
	path := newPath(t)
	stores := make([]*store, writers)
	for i := range stores {
		stores[i] = openAt(t, path)
	}
	var wg sync.WaitGroup
	for i, s := range stores {
		wg.Go(func() {
			for round := range bytesEach / (256 << 10) {
				err := s.send(t.Context(), creates(fmt.Sprint(i, "-", round), 1, 256<<10))
				if size := statOf(t, path+walSuffix).Size(); err != nil || size > 40<<20 {
					t.Errorf("the WAL has %d bytes, %v", size, err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func TestTheWALShrinksAfterALongRead(t *testing.T) {
	t.Parallel()
	path := newPath(t)
	s := openAt(t, path)
	backup := outsider(t, path, "BEGIN; SELECT count(*) FROM dedup_records")
	for round := 0; statOf(t, path+walSuffix).Size() <= 41<<20; round++ {
		must(t, s.send(t.Context(), creates(fmt.Sprint(round), 2, backend.MaxValue)))
	}
	must(t, backup.Exec("COMMIT"))
	for _, key := range []string{"checkpoint", "restart"} {
		must(t, errOf(s.Create(t.Context(), key, mine, time.Hour)))
	}
	if size := statOf(t, path+walSuffix).Size(); size > 40<<20 {
		t.Errorf("the WAL has %d bytes", size)
	}
}

func TestTheWALIsAsLongAsTheDiskCanCopyPromptly(t *testing.T) {
	const limit = 8 * minWALPages
	for took, want := range map[time.Duration]int{0: 2 * limit, checkpointTime: limit, 4 * checkpointTime: limit / 4, time.Hour: minWALPages} {
		if got := nextWALLimit(limit, took); got != want {
			t.Errorf("after %v the limit is %d, want %d", took, got, want)
		}
	}
	if got := nextWALLimit(maxWALPages, 0); got != maxWALPages {
		t.Errorf("the limit has grown to %d", got)
	}
}

// If SQLite spilled its cache, the walFile would keep those pages, and later write them over another's commit.
func TestALargeTransactionThatFailsLeavesNothing(t *testing.T) {
	t.Parallel()
	path := newPath(t)
	s, other := openAt(t, path), openAt(t, path)
	must(t, errOf(s.Create(t.Context(), "first", mine, time.Hour)))
	err := s.db.transact(t.Context(), func(now int64) (err error) {
		for _, op := range creates("failed", 8, backend.MaxValue) {
			err = errors.Join(err, s.db.apply(op, now))
		}
		return errors.Join(err, io.EOF)
	})
	wantError(t, err, "EOF")
	severalPages := bytes.Repeat(theirs, pageSize)
	must(t, errOf(other.Create(t.Context(), "other", severalPages, time.Hour)))
	must(t, errOf(s.Create(t.Context(), "last", mine, time.Hour)))
	wantValue(t, openAt(t, path), "other", severalPages)
	keys := dump(t, outsider(t, path, ""), "SELECT key FROM dedup_records UNION ALL SELECT * FROM pragma_integrity_check")
	if keys != "first\nlast\nother\nok" {
		t.Errorf("the file has %q", keys)
	}
}
