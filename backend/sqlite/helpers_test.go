package sqlite

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

var (
	must, errOf = storetest.Must, storetest.ErrOf

	mine, theirs = []byte("mine"), []byte("theirs")
)

func newPath(t *testing.T) string { return filepath.Join(t.TempDir(), "dedup.db") }

// openAt returns a store that is closed with the test. Each has a connection and locks of its own, as another process would.
func openAt(t *testing.T, path string) *store { return openWith(t, path, time.Now) }

func openWith(t *testing.T, path string, clock func() time.Time) *store {
	t.Helper()
	s, err := open(t.Context(), path, clock)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

// A testClock moves only when it is told to.
type testClock struct{ elapsed atomic.Int64 }

func (c *testClock) now() time.Time { return time.Unix(1_800_000_000, c.elapsed.Load()) }

func (c *testClock) step(d time.Duration) { c.elapsed.Add(int64(d)) }

// outsider opens the file as another program would, and runs sql.
func outsider(t *testing.T, path, sql string) *conn {
	t.Helper()
	opened, err := sqlite3.OpenFlags(path, 0)
	must(t, err)
	c := &conn{opened, map[string]*sqlite3.Stmt{}}
	t.Cleanup(func() { must(t, c.close()) })
	must(t, c.BusyTimeout(time.Minute))
	must(t, c.Exec(sql))
	return c
}

// dump returns a line for each row of a query.
func dump(t *testing.T, c *conn, sql string) string {
	t.Helper()
	var lines []string
	must(t, c.query(sql, func(r row) {
		var columns []string
		for i := range r.ColumnCount() {
			columns = append(columns, r.ColumnText(i))
		}
		lines = append(lines, strings.Join(columns, "|"))
	}))
	return strings.Join(lines, "\n")
}

// snapshot returns the name, mode and content of all that is in a folder.
func snapshot(t *testing.T, folder string) string {
	t.Helper()
	var all strings.Builder
	must(t, filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		var content []byte
		if info.Mode().IsRegular() {
			content, err = os.ReadFile(path)
		}
		fmt.Fprintf(&all, "%s %v %x\n", path, info.Mode(), content)
		return err
	}))
	return all.String()
}

func statOf(t *testing.T, path string) fs.FileInfo {
	t.Helper()
	info, err := os.Stat(path)
	must(t, err)
	return info
}

func wantValue(t *testing.T, s *store, key string, want []byte) {
	t.Helper()
	if got, err := s.Get(t.Context(), key); err != nil || string(got) != string(want) {
		t.Errorf("%s holds %.20q, %v; want %.20q", key, got, err, want)
	}
}

func wantError(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("the error is %v, want one with %q", err, cause)
	}
}
