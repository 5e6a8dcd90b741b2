//go:build unix

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
)

var must = storetest.Must

// The tests run this binary as the program, so that streams, signals and exit codes are real.
const asProgram = "DEDUP_TEST_AS_PROGRAM"

// They also run it as a command, which is printSignals.
const asSignalPrinter = "DEDUP_TEST_AS_SIGNAL_PRINTER"

// testStore is the memory store under a name that run does not refuse. Only this binary knows it.
const testStore = "test://"

func init() {
	backend.Register("test", func(context.Context, *backend.URL) (backend.Store, error) {
		return memory.New(memory.Options{}), nil
	})
	shared := sync.OnceValue(func() *memory.Store { return memory.New(memory.Options{}) })
	backend.Register("broken", func(context.Context, *backend.URL) (backend.Store, error) {
		return brokenStore{shared().Share()}, nil
	})
}

// A brokenStore fails some checks of the conformance suite, since it has no fences.
type brokenStore struct{ *memory.Store }

func (brokenStore) Fence(context.Context, string, []byte) (uint64, error) { return 0, nil }

func TestMain(m *testing.M) {
	if role := os.Getenv(asSignalPrinter); role != "" {
		printSignals(role)
		os.Exit(0)
	}
	if os.Getenv(asProgram) != "" {
		main()
	}
	cmdtest.Use(os.Args[0], asProgram+"=1")
	os.Exit(m.Run())
}

func TestMistakes(t *testing.T) {
	t.Parallel()
	dead := "redis://:SECRET@" + testnet.DeadAddr(t)
	for _, c := range []struct {
		url, args string
		code      int
		cause     string
	}{
		{"", "inspect --key k", 64, "--url or DEDUP_URL"},
		{"", "check " + dead, 64, "unexpected argument redis://..."},
		{"oracle://app:SECRET@db", "check", 64, `unknown scheme "oracle"`},
		{"memory://", "inspect", 64, "either --key or --part"},
		{"memory://", "forget --key k --part p", 64, "either --key or --part"},
		{testStore, "run --key k -- true", 64, "--retention"},
		{testStore, "run --key k --retention 1w -- true", 64, `"1w"`},
		{testStore, "run --key k --retention 0s -- true", 64, "Retention is 0s"},
		{testStore, "run --key k --retention 1h --max-run 0s -- true", 64, "MaxRun is 0s"},
		{testStore, "run --key k --retention 1h --", 64, "command"},
		{testStore + "?lease=10s", "run --key k --retention 1h --grace 2s -- true", 64, "from 0 to 1s"},
		{"memory://", "check --slack=-1s", 64, "not negative"},
		{testStore, "list --limit=-1", 64, "not be negative"},
		{testStore, "list --check-move", 64, "both stores"},
		{testStore, "cancel --task pay", 64, "either --key or --part"},
		{testStore, "cancel --key order-42", 64, "or --task"},
		{testStore, "cancel --part a --part b", 64, "or --task"},
		{dead, "list", 69, "connection refused"},
		{dead, "cancel --task pay --key k", 69, "connection refused"},
		{dead, "check", 69, "connection refused"},
		{testStore, "run --url " + dead + " --key k --retention 1h -- echo ran", 69, "connection refused"},
	} {
		cmdtest.Start(t, c.url, strings.Fields(c.args)...).Want(c.code, "", c.cause)
	}

	cmdtest.Start(t, "", "check", "redis://:my SECRET@host").Want(64, "", "unexpected argument")

	var r struct{ Error string }
	code, out := cmdtest.Start(t, dead, "--json", "inspect", "--key", "k").Finish()
	if must(t, json.Unmarshal([]byte(out), &r)); code != 69 || !strings.Contains(r.Error, "connection refused") {
		t.Errorf("with --json: %d, %s", code, out)
	}
	if code, out := cmdtest.Start(t, dead).Finish(); code != 0 || !strings.Contains(out, "Exit codes") || strings.Contains(out, "SECRET") {
		t.Errorf("with no arguments: %d, %s", code, out)
	}
}

func TestRunRefusesTheMemoryStore(t *testing.T) {
	t.Parallel()
	const why = "would run every time"
	for _, url := range []string{"memory://", " MEMORY:///", "Memory://?namespace=shop", "memory://?previous=test%3A%2F%2F"} {
		cmdtest.StartScript(t, url, "k", "echo ran").Want(64, "", why)
		cmdtest.StartScript(t, testStore, "k", "echo ran", "--url", url).Want(64, "", why)
	}
	cmdtest.StartScript(t, "memory://", "k", "echo ran", "--json").Want(64, "", `{"status":"not_run","exit_code":64,`)
	cmdtest.StartScript(t, "memory://", "k", "echo ran", "--url", testStore).Want(0, "ran\n", "")
}

func TestCheckTriesThePreviousStoreAlone(t *testing.T) {
	t.Parallel()
	var r struct {
		Failed   int
		Previous struct{ Passed, Failed int }
	}
	code, out := cmdtest.Start(t, "memory://?previous=broken%3A%2F%2F", "check", "--json").Finish()
	if must(t, json.Unmarshal([]byte(out), &r)); code != 1 || r.Failed > 0 || r.Previous.Passed == 0 || r.Previous.Failed == 0 {
		t.Errorf("%d, %s", code, out)
	}
}

func TestCheckFails(t *testing.T) {
	t.Parallel()
	var r struct {
		Backend        string
		Passed, Failed int
		Checks         []struct{ Name, Error string }
	}
	code, out := cmdtest.Start(t, "broken://", "check", "--json").Finish()
	must(t, json.Unmarshal([]byte(out), &r))
	if code != 1 || r.Backend != "memory" || r.Passed == 0 || r.Failed == 0 || !strings.Contains(fmt.Sprint(r.Checks), "Fence") {
		t.Errorf("%d, %s", code, out)
	}
}
