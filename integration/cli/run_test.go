//go:build unix

package cli_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
)

func TestRun(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	url := "redis://" + server.Addr

	t.Run("passes on streams, arguments and status", func(t *testing.T) {
		p := cmdtest.Start(t, url, "run", "--retention=1h", "--key=streams", "--", "sh", "-c", `cat; echo "$1" "$2" >&2; exit 3`, "sh", "--json", "$(text)")
		fmt.Fprint(p.In, "input")
		must(t, p.In.Close())
		p.Want(3, "input", "--json $(text)\n")
	})
	t.Run("runs until it has succeeded", func(t *testing.T) {
		cmdtest.Start(t, url, "run", "--key=k", "--retention=1h", "no-such-command").Want(127, "", "not found")
		cmdtest.Start(t, url, "run", "--key=k", "--retention=1h", "--json", "no-such-command").Want(127, "", `{"status":"not_run","exit_code":127,`)
		cmdtest.Start(t, url, "run", "--key=k", "--retention=1h", t.TempDir()).Want(126, "", "denied")
		cmdtest.StartScript(t, url, "k", "kill -KILL $$", "--json").Want(137, "", `{"status":"failed","exit_code":137,`)
		cmdtest.StartScript(t, url, "k", "echo ran", "--json").Want(0, "ran\n", `{"status":"succeeded","exit_code":0}`)
		cmdtest.StartScript(t, url, "k", "echo ran", "--json").Want(0, "", `{"status":"skipped","exit_code":0}`)
		cmdtest.StartScript(t, url, "k", "echo ran").Want(0, "", "")
	})
	t.Run("runs again after the retention", func(t *testing.T) {
		for range 2 {
			cmdtest.Start(t, url, "run", "--key=brief", "--retention=1ms", "echo", "ran").Want(0, "ran\n", "")
		}
	})
	t.Run("gives way to a run elsewhere, or takes over", func(t *testing.T) {
		first := cmdtest.StartScript(t, url, "shared", "echo; read line; exit 1").AwaitLine()
		cmdtest.StartScript(t, url, "shared", "echo ran").Want(75, "", `another run has the key "shared"`)
		cmdtest.Start(t, url, "forget", "--key", "shared").Want(75, "", "in flight")
		second := cmdtest.StartScript(t, url, "shared", "echo ran", "--wait", "1m")
		cmdtest.Start(t, url, "inspect", "--key", "shared").Want(0, "running\n", "")
		must(t, first.In.Close())
		first.Want(1, "", "")
		second.Want(0, "ran\n", "")
	})
	t.Run("passes on signals", func(t *testing.T) {
		for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGUSR1} {
			p := cmdtest.StartScript(t, url, "signals", "trap 'echo trapped; exit 9' TERM USR1; echo; read line").AwaitLine()
			must(t, p.Process.Signal(sig))
			p.Want(9, "trapped\n", "")
		}
	})
	t.Run("frees the key of a command that exits with 0 when it is asked to stop", func(t *testing.T) {
		const script = "trap 'exit 0' INT TERM; echo; read line"
		p := cmdtest.StartScript(t, url, "polite", script).AwaitLine()
		must(t, p.Process.Signal(syscall.SIGTERM))
		p.Want(143, "", "signal: terminated; the command was stopped")

		keyboard, attach := cmdtest.OpenTerminal(t)
		p = cmdtest.StartWith(t, attach, url, "run", "--key=polite", "--retention=1h", "--", "sh", "-c", script).AwaitLine()
		must(t, storetest.ErrOf(keyboard.WriteString("\x03")))
		p.Want(130, "", "signal: interrupt; the command was stopped")

		cmdtest.StartScript(t, url, "polite", "echo ran").Want(0, "ran\n", "")
	})
	t.Run("keeps bytes that are not UTF-8", func(t *testing.T) {
		for _, text := range []string{"caf\xe9", "caf\xe8"} {
			cmdtest.Start(t, url, "run", "--key", text, "--retention=1h", "--", "printf", "%s", text).Want(0, text, "")
			cmdtest.Start(t, url, "run", "--part="+text, "--retention=1h", "printf", "%s", text).Want(0, text, "")
		}
	})
	// A child that is left holds standard output, and so keeps want from returning.
	for name, adjust := range map[string]func(*exec.Cmd){"as under cron": func(*exec.Cmd) {}, "under a terminal": cmdtest.UnderTerminal(t)} {
		run := func(t *testing.T, flags ...string) *cmdtest.Program {
			return cmdtest.StartWith(t, adjust, url, slices.Concat([]string{"run", "--key=family", "--retention=1h", "--grace=100ms", "--json"}, flags,
				[]string{"--", "sh", "-c", `(trap '' TERM; echo; sleep 200; :) & wait`})...).AwaitLine()
		}
		t.Run("stops at max-run, with its children, "+name, func(t *testing.T) {
			run(t, "--max-run=2s").Want(124, "", `{"status":"stopped","exit_code":124,"error":"dedup: lease lost: the work ran for longer than MaxRun`)
			cmdtest.Start(t, url, "inspect", "--key", "family").Want(0, "absent\n", "")
		})
		t.Run("stops what a failed command has left, "+name, func(t *testing.T) {
			p := run(t)
			must(t, p.Process.Signal(syscall.SIGTERM))
			p.Want(143, "", `"failed"`)
		})
	}
	t.Run("lets the command use the terminal", func(t *testing.T) {
		cmdtest.StartWith(t, cmdtest.UnderTerminal(t), url, "run", "--key=prompt", "--retention=1h", "--max-run=1m", "--", "sh", "-c", "stty sane </dev/tty").Want(0, "", "")
	})
	t.Run("outlives the reader of its log", func(t *testing.T) {
		reader, writer, err := os.Pipe()
		must(t, errors.Join(err, reader.Close()))
		defer writer.Close()
		cmdtest.StartWith(t, func(cmd *exec.Cmd) { cmd.Stderr = writer }, url, "run", "--key=pipe", "--retention=1h", "--max-run=1s", "sleep", "200").Want(124, "", "")
	})
	t.Run("stops when its lease is lost", func(t *testing.T) {
		p := cmdtest.StartScript(t, url+"/1?lease=9s", "lost", "trap 'echo tidied; exit 0' TERM; echo; read line").AwaitLine()
		server.Do("flushall")
		p.Want(124, "tidied\n", "lease lost")
		cmdtest.Start(t, url+"/1", "inspect", "--key", "lost").Want(0, "absent\n", "")
	})
	if runtime.GOOS == "linux" {
		t.Run("takes its command and the children along when it is killed", func(t *testing.T) {
			p := cmdtest.StartScript(t, url, "killed", "timeout 200 sleep 200 & (setsid sh -c 'echo; exec sleep 200' &); exec sleep 200").AwaitLine()
			must(t, p.Process.Kill())
			p.Want(-1, "", "")
		})
	}
	t.Run("succeeds although the record fails", func(t *testing.T) {
		p := cmdtest.StartScript(t, url+"?timeout=2s", "unrecorded", "echo; cat", "--json").AwaitLine()
		server.Kill()
		must(t, p.In.Close())
		p.Want(0, "", `{"status":"unrecorded","exit_code":0}`)
	})
}
