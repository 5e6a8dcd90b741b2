package backend

import (
	"errors"
	"net/url"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func skipOnWindows(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("these paths have no drive")
	}
}

func TestASQLiteURLKeepsItsPath(t *testing.T) {
	skipOnWindows(t)
	for raw, path := range map[string]string{
		"sqlite:///var/lib/dedup.db":        "/var/lib/dedup.db",
		"SQLite:////var/lib/dedup.db":       "/var/lib/dedup.db",
		`"sqlite:///My Files/a b.db"`:       "/My Files/a b.db",
		"sqlite:///home/ann@corp/~old/d.db": "/home/ann@corp/~old/d.db",
		"sqlite:///a/100%25%3F%23+.db":      "/a/100%?#+.db",
		"sqlite:///%24a/%24b.db":            "/$a/$b.db",
		"sqlite:///env=prod/R&D/a:b":        "/env=prod/R&D/a:b",
		"sqlite:///link/../dedup.db":        "/link/../dedup.db",
	} {
		want := URL{Scheme: "sqlite", Path: path, Params: map[string]string{}}
		if got, err := ParseURL(raw); err != nil || !reflect.DeepEqual(*got, want) {
			t.Errorf("ParseURL(%q) = %+v, %v; want %+v", raw, got, err, want)
		}
	}
}

func TestAnyEscapedFileNameSurvives(t *testing.T) {
	skipOnWindows(t)
	rapid.Check(t, func(t *rapid.T) {
		path := "/data/" + rapid.String().Draw(t, "name") + ".db"
		escaped := strings.ReplaceAll(url.QueryEscape(path), "+", "%20")
		u, err := ParseURL("sqlite://" + escaped + "?namespace=shop")
		if err != nil || u.Path != path || u.Params["namespace"] != "shop" {
			t.Fatalf("got %+v, %v", u, err)
		}
	})
}

func TestABadSQLiteURLSaysWhatToWrite(t *testing.T) {
	skipOnWindows(t)
	for raw, cause := range map[string]string{
		"sqlite://":                        "needs a file",
		"sqlite:///?namespace=a":           "needs a file",
		"sqlite://b.db":                    "relative",
		"sqlite://data/b.db":               "relative",
		"sqlite://./b.db":                  "relative",
		"sqlite:///./b.db":                 "relative",
		"sqlite:///../b.db":                "relative",
		"sqlite://ann:SECRET@host/b.db":    "relative",
		"sqlite:///b.db":                   "no folder",
		"sqlite://~/b.db":                  "nothing expands",
		"sqlite:///~/b.db":                 "nothing expands",
		"sqlite:///$HOME/b.db":             "nothing expands",
		"sqlite:///home/$USER/b.db":        "nothing expands",
		"sqlite:///data/b-${ENV}.db":       "%24",
		"sqlite:///data/":                  "names a folder",
		"sqlite://:memory:":                "memory://",
		"sqlite:///:memory:":               "memory://",
		"sqlite:///C:/data/b.db":           "not Windows",
		"sqlite:///data/100%.db":           "%25",
		"sqlite:///data/#1.db":             "%23",
		"sqlite:///data/b.db&lease=1s":     "start with ?",
		"sqlite:///a/b?previous=x://u:p@h": "%40",
		"sqlite:b.db":                      fileAdvice,
		"sqlite:/data/b.db":                fileAdvice,
		"jdbc:sqlite:/data/b.db":           fileAdvice,
		"file:b.db?mode=rwc":               fileAdvice,
		"/data/b.db":                       fileAdvice,
		"file:///data/b.db":                fileAdvice,
		"sqlite3:///data/b.db":             fileAdvice,
		"sqlite+aiosqlite:///data/b.db":    fileAdvice,
		"sqlite:///data/b.db":              `import _ "github.com/dedup/dedup/backend/sqlite"`,
	} {
		_, err := Open(t.Context(), raw)
		if !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("Open(%q) = %v; want ErrInvalid about %q", raw, err, cause)
		}
	}
}

func TestOnWindowsAPathNeedsADrive(t *testing.T) {
	for written, want := range map[string]string{
		"/C:/shop/d.db":       "C:/shop/d.db",
		"c:/d.db":             "c:/d.db",
		`/C:\shop\d.db`:       `C:\shop\d.db`,
		"/C:d.db":             "",
		"/shop/d.db":          "",
		"d.db":                "",
		"//server/share/d.db": "",
		`\\server\share\d.db`: "",
	} {
		got, err := absolutePath(written, true)
		if got != want || want == "" && !strings.Contains(err.Error(), "local drive") {
			t.Errorf("%s gives %q, %v; want %q", written, got, err, want)
		}
	}
}
