package storetest

import (
	"net/url"
	"path/filepath"
	"strings"
	"testing"
)

// SQLiteURL returns the URL of a new store, whose folder is deleted with the test.
func SQLiteURL(t testing.TB) string { return SQLiteAt(filepath.Join(t.TempDir(), "dedup.db")) }

// SQLiteAt returns the URL of the store at an absolute path.
func SQLiteAt(path string) string {
	u := url.URL{Scheme: "sqlite", Path: "/" + strings.TrimPrefix(filepath.ToSlash(path), "/")}
	return u.String()
}
