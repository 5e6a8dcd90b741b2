package sqlite

import (
	"bytes"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
)

const nobody = 65534

// dropRoot has the rest of the test open files as a plain user. Root could write to any folder.
func dropRoot(t *testing.T) {
	if os.Geteuid() == 0 {
		runtime.LockOSThread() // The id is this thread's alone, and the thread ends with the test.
		must(t, unix.Setfsuid(nobody))
	}
}

func TestAPlaceThatCannotBeWrittenIsRefused(t *testing.T) {
	dropRoot(t)
	folder := t.TempDir()
	must(t, openAt(t, folder+"/existing.db").Close())
	must(t, openAt(t, folder+"/open/readonly.db").Close())
	must(t, os.WriteFile(folder+"/empty.db", nil, 0o600))
	must(t, errors.Join(os.Chmod(folder+"/open/readonly.db", 0o400), os.Chmod(folder, 0o500)))
	defer os.Chmod(folder, 0o700) //nolint:errcheck // the cleanup reports it
	for _, name := range []string{"new.db", "new/dedup.db", "existing.db", "empty.db", "open/readonly.db"} {
		wantRefusal(t, folder, folder+"/"+name, "must be able to write")
	}
}

// To take such a file out of the URL, as is right for a missing one, would lose its records.
func TestAPreviousFileThatCannotBeReachedIsNotCalledMissing(t *testing.T) {
	dropRoot(t)
	folder := t.TempDir()
	must(t, openAt(t, folder+"/dedup.db").Close())
	must(t, os.Chmod(folder, 0))
	defer os.Chmod(folder, 0o700) //nolint:errcheck // the cleanup reports it
	_, err := dedup.Open(t.Context(), storetest.SQLiteAt(newPath(t))+"?previous="+url.PathEscape(storetest.SQLiteAt(folder+"/dedup.db")))
	wantError(t, err, "must be able to write")
}

func TestRootLeavesTheCompanionsToTheOwner(t *testing.T) {
	path := newPath(t)
	must(t, openAt(t, path).Close())
	if err := os.Chown(path, nobody, nobody); err != nil {
		t.Skip("it needs root:", err)
	}
	openAt(t, path)
	for _, suffix := range suffixes {
		if owner := statOf(t, path+suffix).Sys().(*syscall.Stat_t); owner.Uid != nobody || owner.Gid != nobody {
			t.Errorf("%s belongs to %d:%d", path+suffix, owner.Uid, owner.Gid)
		}
	}
}

// Another user who starts at the same moment would fail on a companion whose owner or mode is not yet set.
func TestTheCompanionsAppearWithTheirFinalMode(t *testing.T) {
	path := newPath(t)
	must(t, errors.Join(os.WriteFile(path, nil, privateFile), os.Chmod(path, 0o660)))
	watcher, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	must(t, err)
	defer unix.Close(watcher)
	must(t, errOf(unix.InotifyAddWatch(watcher, filepath.Dir(path), unix.IN_ATTRIB)))

	openAt(t, path)
	wantModes(t, path, 0o660)
	changes := make([]byte, 1<<16) // each ends in the name of its file
	must(t, errOf(unix.Read(watcher, changes)))
	for _, suffix := range []string{walSuffix, shmSuffix, journalSuffix} {
		if bytes.Contains(changes, []byte(suffix+"\x00")) {
			t.Errorf("the owner or the mode of %s was set after it had appeared", path+suffix)
		}
	}
	files, err := os.ReadDir(filepath.Dir(path))
	if err != nil || len(files) != len(suffixes) {
		t.Errorf("the folder has %v: %v", files, err)
	}
}

func TestANetworkFileSystemIsRefused(t *testing.T) {
	folder := t.TempDir()
	var stats unix.Statfs_t
	must(t, unix.Statfs(folder, &stats))
	kind := uint32(stats.Type)
	defer func(original fileSystem) { fileSystems[kind] = original }(fileSystems[kind])
	fileSystems[kind] = fileSystems[unix.NFS_SUPER_MAGIC]
	wantRefusal(t, folder, folder+"/dedup.db", "is on NFS")
}

// onSmallDisk runs the test again in a process that alone sees a disk of 2 MiB. It returns the disk's folder there, and "" here.
func onSmallDisk(t *testing.T) (folder string) {
	const variable = "DEDUP_TEST_SMALL_DISK"
	if folder = os.Getenv(variable); folder != "" {
		if err := unix.Mount("tmpfs", folder, "tmpfs", 0, "size=2m"); err != nil {
			t.Skip(err)
		}
		return folder
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+t.TempDir())
	child.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	out, err := child.CombinedOutput()
	if child.Process == nil || bytes.Contains(out, []byte("--- SKIP")) {
		t.Skipf("this system allows no private mount: %v %s", err, out)
	}
	if err != nil {
		t.Errorf("%v\n%s", err, out)
	}
	return ""
}

func TestOnAFullDisk(t *testing.T) {
	disk, ctx := onSmallDisk(t), t.Context()
	if disk == "" {
		return
	}
	must(t, openAt(t, disk+"/closed.db").Close())
	s := openAt(t, disk+"/dedup.db")
	if findings, err := s.Audit(ctx); err != nil || !strings.Contains(fmt.Sprint(findings), "is on tmpfs") {
		t.Errorf("Audit = %v, %v", findings, err)
	}
	if err := os.WriteFile(disk+"/ballast", make([]byte, 2<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatal(err)
	}
	for _, name := range []string{"new.db", "closed.db"} {
		if _, err := open(ctx, disk+"/"+name, time.Now); !errors.Is(err, backend.ErrFull) {
			t.Errorf("%s got %v", name, err)
		}
	}
	must(t, os.Truncate(disk+"/ballast", 1<<20))

	value, stored := bytes.Repeat(mine, 1000), 0
	for {
		_, err := s.Create(ctx, fmt.Sprint(stored), value, time.Hour)
		if errors.Is(err, backend.ErrFull) {
			break
		}
		must(t, err)
		stored++
	}

	// A duplicate and a read still get their answers, even in one batch with a write.
	if current, err := s.Create(ctx, "0", theirs, time.Hour); err != nil || !bytes.Equal(current, value) {
		t.Errorf("a duplicate got %.9q, %v", current, err)
	}
	read := &storekit.Op{Kind: storekit.Get, Key: "0"}
	write := &storekit.Op{Kind: storekit.Create, Key: "refused", Value: bytes.Repeat(value, 9), TTL: time.Hour}
	must(t, s.send(ctx, []*storekit.Op{write, read}))
	if !errors.Is(write.Err, backend.ErrFull) || read.Err != nil || !bytes.Equal(read.Current, value) {
		t.Errorf("the write got %v, and the read %.9q, %v", write.Err, read.Current, read.Err)
	}

	g := storetest.New(t, s)
	testnet.Eventually(t, "the probes to use up the last bytes", func() error {
		if err := g.Ready(ctx); !errors.Is(err, backend.ErrFull) {
			return errors.Join(errors.New("the disk is not full to Ready"), err)
		}
		return nil
	})

	must(t, os.Remove(disk+"/ballast"))
	must(t, g.Ready(ctx))
	must(t, errOf(s.Create(ctx, "later", mine, time.Hour)))
	must(t, s.Close())
	reopened := openAt(t, disk+"/dedup.db")
	wantValue(t, reopened, "refused", nil)
	wantValue(t, reopened, "later", mine)
	for i := range stored {
		wantValue(t, reopened, fmt.Sprint(i), value)
	}
}
