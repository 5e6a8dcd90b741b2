package sqlite

import (
	"bytes"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/storetest"
)

// wantRefusal checks the error, and that nothing in folder has changed.
func wantRefusal(t *testing.T, folder, path, cause string) {
	t.Helper()
	before := snapshot(t, folder)
	g, err := dedup.Open(t.Context(), storetest.SQLiteAt(path))
	if err == nil {
		must(t, g.Close())
	}
	wantError(t, err, cause)
	if !errors.Is(err, dedup.ErrInvalid) {
		t.Errorf("%v is no ErrInvalid", err)
	}
	if after := snapshot(t, folder); after != before {
		t.Errorf("the folder had\n%.500s\nand has\n%.500s", before, after)
	}
}

func TestAMoveRefusesAPreviousFileThatDoesNotExist(t *testing.T) {
	mistyped := newPath(t)
	_, err := dedup.Open(t.Context(), storetest.SQLiteAt(newPath(t))+"?previous="+url.PathEscape(storetest.SQLiteAt(mistyped)))
	wantError(t, err, "does not exist")
	if exists(mistyped) {
		t.Error("the file was made")
	}
}

// crashAfter leaves at path what a process would that was killed after running sql.
func crashAfter(t *testing.T, path, sql, companion string) {
	t.Helper()
	running := newPath(t)
	outsider(t, running, sql)
	for _, suffix := range []string{"", companion} {
		content, err := os.ReadFile(running + suffix)
		must(t, errors.Join(err, os.WriteFile(path+suffix, content, 0o644)))
	}
}

func TestAStoreThatWasKilledInTheMakingIsMadeAgain(t *testing.T) {
	path := newPath(t)
	// With so small a cache, SQLite writes some pages before the first.
	crashAfter(t, path, "PRAGMA cache_size = 1; BEGIN;"+schema+"INSERT INTO dedup_records VALUES ('k', NULL, zeroblob(200000))", journalSuffix)
	if statOf(t, path).Size() == 0 {
		t.Fatal("the file is empty")
	}
	wantValue(t, openAt(t, path), "k", nil)
}

func TestAFileThatIsNotTheStoresIsLeftAlone(t *testing.T) {
	holding := func(content string) func(*testing.T, string) {
		return func(t *testing.T, path string) { must(t, os.WriteFile(path, []byte(content), 0o644)) }
	}
	madeBy := func(sql string) func(*testing.T, string) {
		return func(t *testing.T, path string) { must(t, outsider(t, path, sql).close()) }
	}
	for name, c := range map[string]struct {
		make  func(t *testing.T, path string)
		cause string
	}{
		"text":                              {holding(strings.Repeat("a line\n", 999)), "not a SQLite database"},
		"one byte, which SQLite overwrites": {holding("\n"), "not a SQLite database"},
		"zeros":                             {holding(strings.Repeat("\x00", 4096)), "not a SQLite database"},
		"half a header":                     {holding("SQLite format 3\x00"), "not a SQLite database"},
		"a folder":                          {func(t *testing.T, path string) { must(t, os.Mkdir(path, 0o755)) }, "not a file"},
		"a database":                        {madeBy("CREATE TABLE orders (id)"), "another program's"},
		"a database with our version":       {madeBy("PRAGMA user_version = 1; PRAGMA journal_mode = WAL"), "another program's"},
		"a crashed database, whose WAL SQLite would replay": {func(t *testing.T, path string) {
			crashAfter(t, path, "PRAGMA journal_mode = WAL; CREATE TABLE orders (id)", walSuffix)
		}, "another program's"},
		"a later format": {func(t *testing.T, path string) {
			must(t, openAt(t, path).Close())
			madeBy("PRAGMA user_version = 2")(t, path)
		}, "format version 2"},
		"a store that is cut short": {func(t *testing.T, path string) {
			must(t, openAt(t, path).Close())
			must(t, os.Truncate(path, pageSize))
		}, "damaged"},
	} {
		t.Run(name, func(t *testing.T) {
			path := newPath(t)
			c.make(t, path)
			wantRefusal(t, filepath.Dir(path), path, c.cause)
		})
	}
}

func TestPathsAsPeopleWriteThem(t *testing.T) {
	names := []string{"My Files/a b.db", "ann@corp/~old.db", "100%/%41.db", "R&D/#1+=.db", "ünï/数据", "a/b/c/d"}
	if runtime.GOOS != "windows" {
		names = append(names, "why?vfs=memdb/:memory:")
	}
	for _, name := range names {
		path := filepath.Join(t.TempDir(), name)
		s := storetest.OpenStore(t, storetest.SQLiteAt(path))
		must(t, errOf(s.Create(t.Context(), "k", mine, time.Hour)))
		must(t, s.Close())
		// After Close, the one file has it all.
		entries, err := os.ReadDir(filepath.Dir(path))
		must(t, err)
		content, err := os.ReadFile(path)
		if err != nil || len(entries) != 1 || !bytes.Contains(content, mine) {
			t.Errorf("%s: the folder has %v, and the file %d bytes, %v", name, entries, len(content), err)
		}
	}
}

func TestTheDriversParametersAreRefused(t *testing.T) {
	storetest.OpenFails(t, backend.ErrInvalid, map[string]string{storetest.SQLiteURL(t) + "?_pragma=synchronous(off)": "unknown parameter"})
}
