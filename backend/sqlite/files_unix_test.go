//go:build unix

package sqlite

import (
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

var suffixes = []string{"", walSuffix, shmSuffix}

func wantModes(t *testing.T, path string, want fs.FileMode) {
	t.Helper()
	for _, suffix := range suffixes {
		if got := statOf(t, path+suffix).Mode(); got != want {
			t.Errorf("%s has the mode %v, want %v", path+suffix, got, want)
		}
	}
}

func TestNoOtherUserCanReadTheFiles(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0))
	path := t.TempDir() + "/new/dedup.db"
	for range 2 { // Close deletes the companions
		s := openAt(t, path)
		wantModes(t, path, 0o600)
		must(t, s.Close())
	}
	if mode := statOf(t, filepath.Dir(path)).Mode().Perm(); mode != 0o700 {
		t.Errorf("the folder has the mode %v", mode)
	}

	for before, after := range map[fs.FileMode]fs.FileMode{0o644: 0o600, 0o640: 0o640, 0o664: 0o660, 0o666: 0o660, 0o660: 0o660} {
		path := newPath(t)
		must(t, errors.Join(os.WriteFile(path, nil, before), os.Chmod(path, before)))
		openAt(t, path)
		wantModes(t, path, after)
	}
}

func TestAuditReportsAFileThatAllCanRead(t *testing.T) {
	path := newPath(t)
	s := openAt(t, path)
	severe := func() (risks string) {
		findings, err := s.Audit(t.Context())
		must(t, err)
		for _, finding := range findings {
			if finding.Severe {
				risks += finding.Risk
			}
		}
		return risks
	}
	if risks := severe(); risks != "" {
		t.Errorf("a new store has the risks %q", risks)
	}
	must(t, os.Chmod(path+walSuffix, 0o644))
	if risks := severe(); !strings.Contains(risks, "-wal has the mode 0644") {
		t.Errorf("the risks are %q", risks)
	}
}

func TestLinksLeadToTheSameStore(t *testing.T) {
	folder := t.TempDir()
	path := folder + "/disk/data/dedup.db"
	must(t, errOf(openAt(t, path).Create(t.Context(), "k", mine, time.Hour)))
	must(t, errors.Join(os.Symlink(path, folder+"/file"), os.Symlink("disk/data", folder+"/folder")))
	for _, other := range []string{"/file", "/folder/dedup.db", "/folder/../data/dedup.db"} {
		wantValue(t, openAt(t, folder+other), "k", mine)
		move := storetest.SQLiteAt(folder+other) + "?previous=" + url.PathEscape(storetest.SQLiteAt(path))
		storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{move: "the same store"})
	}

	// As when a deploy points "current" at a new release.
	s := openAt(t, folder+"/folder/dedup.db")
	must(t, errors.Join(os.Remove(folder+"/folder"), os.Symlink(t.TempDir(), folder+"/folder")))
	wantError(t, errOf(s.Get(t.Context(), "k")), "deleted or replaced")
}

func TestAPathThatLeadsToNoFileIsRefused(t *testing.T) {
	folder := t.TempDir()
	must(t, errors.Join(os.Symlink("unmounted.db", folder+"/dangling"), os.Symlink("loop", folder+"/loop"),
		os.WriteFile(folder+"/file", mine, 0o600), syscall.Mkfifo(folder+"/pipe", 0o600)))
	for name, cause := range map[string]string{
		"dangling":               "link to a file that does not exist",
		"dangling/dedup.db":      "no file can have this path",
		"loop":                   "no file can have this path",
		"file/dedup.db":          "no file can have this path",
		"pipe":                   "not a file",
		"nul\x00":                "no file can have this path",
		strings.Repeat("n", 300): "too long",
		strings.Repeat("n", 253): "too long", // for the companions
	} {
		wantRefusal(t, folder, folder+"/"+name, cause)
	}
}

func TestCallsFailOnceAFileIsGone(t *testing.T) {
	replace := func(path string) error {
		content, err := os.ReadFile(path)
		return errors.Join(err, os.WriteFile(path+".new", content, 0o600), os.Rename(path+".new", path))
	}
	for name, harm := range map[string]func(string) error{"deleted": os.Remove, "replaced": replace} {
		for _, suffix := range suffixes {
			t.Run(name+suffix, func(t *testing.T) {
				path, ctx := newPath(t), t.Context()
				s := openAt(t, path)
				must(t, errOf(s.Create(ctx, "before", mine, time.Hour)))
				must(t, harm(path+suffix))
				cause := "dedup.db" + suffix + " was deleted or replaced"
				wantError(t, errOf(s.Create(ctx, "after", mine, time.Hour)), cause)
				wantError(t, errOf(s.Get(ctx, "before")), cause)
				_, _, err := s.List(ctx, "tasks", "")
				wantError(t, err, cause)
			})
		}
	}
}

func TestNoStoreOpensOnWhatIsLeftOfAnother(t *testing.T) {
	for name, harm := range map[string]func(path string) error{
		"database deleted": os.Remove,
		"database emptied": func(path string) error { return os.Truncate(path, 0) },
		"WAL deleted":      func(path string) error { return os.Remove(path + walSuffix) },
	} {
		t.Run(name, func(t *testing.T) {
			path := newPath(t)
			must(t, errOf(openAt(t, path).Create(t.Context(), "k", mine, time.Hour)))
			must(t, harm(path))
			wantError(t, errOf(open(t.Context(), path, time.Now)), "stop all processes")
		})
	}
}

func TestAnOldStoreDoesNotHarmItsSuccessor(t *testing.T) {
	path := newPath(t)
	old := openAt(t, path)
	must(t, errOf(old.Create(t.Context(), "k", theirs, time.Hour)))
	must(t, os.RemoveAll(filepath.Dir(path)))
	successor := openAt(t, path)
	must(t, errOf(successor.Create(t.Context(), "k", mine, time.Hour)))
	must(t, old.Close())
	wantValue(t, successor, "k", mine)
	wantValue(t, openAt(t, path), "k", mine)
}
