package processes_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis"
	_ "github.com/dedup/dedup/backend/sqlite"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// These tests run the test binary again as separate processes, on real Redis and on a SQLite file.
const (
	childRole      = "DEDUP_TEST_CHILD"
	childURL       = "DEDUP_TEST_CHILD_URL"
	childNamespace = "DEDUP_TEST_CHILD_NAMESPACE"

	childLease = 2 * time.Second
)

var must, errOf, nothing = storetest.Must, storetest.ErrOf, storetest.Nothing

func TestMain(m *testing.M) {
	switch role := os.Getenv(childRole); role {
	case "":
		storetest.Main(m)
	case "server":
		fmt.Fprintln(os.Stderr, runServer(os.Getenv(childURL)))
		os.Exit(1)
	default:
		os.Exit(runChild(role))
	}
}

func runChild(role string) int {
	ctx, input := context.Background(), bufio.NewScanner(os.Stdin)
	g, err := dedup.Open(ctx, os.Getenv(childURL), dedup.WithNamespace(os.Getenv(childNamespace)), dedup.WithLogger(slog.New(slog.DiscardHandler)),
		dedup.WithLockTTL(10*time.Minute), dedup.WithRetention(10*time.Minute), dedup.WithTimeout(time.Minute))
	if err == nil {
		err = map[string]func(context.Context, *dedup.Guard, *bufio.Scanner) error{"racer": race, "holder": hold, "stepper": holdStep, "caller": keepCalling}[role](ctx, g, input)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

// race goes for the lock, token and Do of each line's batch of tokens, and prints what it won.
func race(ctx context.Context, g *dedup.Guard, input *bufio.Scanner) error {
	for input.Scan() {
		tokens := strings.Fields(input.Text())
		won, errs := make([]string, len(tokens)), make([]error, len(tokens))
		var wg sync.WaitGroup
		for i, token := range tokens {
			wg.Go(func() {
				ran, doErr := g.Once(ctx, token, nothing, dedup.Lease(10*time.Minute))
				if doErr == nil && !ran || errors.Is(doErr, dedup.ErrInFlight) {
					doErr = dedup.ErrDuplicate
				}
				for kind, err := range map[string]error{"do": doErr, "lock": errOf(g.Acquire(ctx, token)), "token": g.Consume(ctx, "ann", token)} {
					if err == nil {
						won[i] += kind + ":" + token + " "
					} else if !errors.Is(err, dedup.ErrDuplicate) {
						errs[i] = err
					}
				}
			})
		}
		wg.Wait()
		if err := errors.Join(errs...); err != nil {
			return err
		}
		fmt.Println(strings.Join(won, ""))
	}
	return nil
}

// hold runs work that lasts until it reads a line, whatever its context says.
func hold(ctx context.Context, g *dedup.Guard, input *bufio.Scanner) error {
	result, err := dedup.Do(ctx, g, "k", func(ctx context.Context) (string, error) {
		fence, err := dedup.Fence(ctx)
		fmt.Println(fence)
		input.Scan()
		return "child", err
	}, dedup.Lease(childLease))
	fmt.Println(result.RecordErr)
	return err
}

// holdStep is hold inside a step, with another step after it.
func holdStep(ctx context.Context, g *dedup.Guard, input *bufio.Scanner) error {
	_, err := g.Once(ctx, "k", func(ctx context.Context) error {
		ctx = context.WithoutCancel(ctx)
		_, err := dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (string, error) {
			fmt.Println("charging")
			input.Scan()
			return "child", nil
		})
		return errors.Join(err, errOf(dedup.Step(ctx, "mail", func(context.Context, dedup.StepInfo) (int, error) { return fmt.Println("mailed") })))
	}, dedup.Lease(childLease), dedup.Resumable())
	fmt.Println(errors.Is(err, dedup.ErrLeaseLost))
	return nil
}

// A fleet is a Guard in this process, and children in the same namespace.
type fleet struct {
	*testing.T
	g              *dedup.Guard
	url, namespace string
}

// onEachStore runs test with a new fleet on each store.
func onEachStore(t *testing.T, test func(*testing.T, *fleet)) {
	for _, name := range []string{"redis", "sqlite"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := &fleet{T: t, url: testserver.EveryURL[name](t), namespace: rand.Text()}
			f.g = storetest.Open(t, f.url, dedup.WithNamespace(f.namespace), dedup.WithRetention(10*time.Minute), dedup.WithTimeout(time.Minute))
			test(t, f)
		})
	}
}

type child struct {
	t   *testing.T
	cmd *exec.Cmd
	in  io.Writer
	out *bufio.Scanner
}

func (f *fleet) spawn(role string) *child {
	cmd := exec.CommandContext(f.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), childRole+"="+role, childURL+"="+f.url, childNamespace+"="+f.namespace)
	cmd.Stderr = os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	must(f, errors.Join(inErr, outErr, cmd.Start()))
	f.Cleanup(func() { _ = cmd.Wait() }) // killed with the test's context
	return &child{f.T, cmd, in, bufio.NewScanner(out)}
}

// freeze stops a child between two writes. On SQLite, one that was stopped in a write would block all others.
func (f *fleet) freeze(c *child) {
	testserver.Eventually(f.T, "a stop outside a write", func() error {
		must(f, testserver.Signal(c.cmd.Process, "STOP"))
		ctx, cancel := context.WithTimeout(f.Context(), time.Second)
		defer cancel()
		err := f.g.Ping(ctx)
		if err != nil {
			must(f, testserver.Signal(c.cmd.Process, "CONT"))
		}
		return err
	})
}

func (c *child) say(line string) { must(c.t, errOf(fmt.Fprintln(c.in, line))) }

func (c *child) hear() string {
	if !c.out.Scan() {
		c.t.Fatal("the child has ended")
	}
	return c.out.Text()
}

func TestFourProcessesRace(t *testing.T) { onEachStore(t, fourProcessesRace) }

func fourProcessesRace(t *testing.T, f *fleet) {
	const keys, batch = 2000, 20
	racers := []*child{f.spawn("racer"), f.spawn("racer"), f.spawn("racer"), f.spawn("racer")}
	winners, scores := map[string]int{}, make([]int, len(racers))
	for round := range keys / batch {
		tokens := make([]string, batch)
		for i := range tokens {
			var err error
			tokens[i], err = f.g.Issue(t.Context(), "ann", dedup.TTL(10*time.Minute))
			must(t, err)
		}
		for i := range racers {
			racers[(round+i)%len(racers)].say(strings.Join(tokens, " "))
		}
		for i, racer := range racers {
			for win := range strings.FieldsSeq(racer.hear()) {
				winners[win]++
				scores[i]++
			}
		}
	}
	t.Logf("wins of each process: %v", scores)
	for win, count := range winners {
		if count != 1 {
			t.Errorf("%s has %d winners", win, count)
		}
	}
	if len(winners) != 3*keys {
		t.Errorf("%d races have a winner, want %d", len(winners), 3*keys)
	}
}

func TestKilledHolderFreesItsKeyWithinALease(t *testing.T) {
	onEachStore(t, killedHolderFreesItsKeyWithinALease)
}

func killedHolderFreesItsKeyWithinALease(t *testing.T, f *fleet) {
	holder := f.spawn("holder")
	holder.hear()
	time.Sleep(childLease / 2) // past a renewal
	if _, err := f.g.Once(t.Context(), "k", nothing); !errors.Is(err, dedup.ErrInFlight) {
		t.Fatalf("while the holder lives: %v", err)
	}
	must(t, holder.cmd.Process.Kill())
	_ = holder.cmd.Wait()
	must(t, f.g.Ping(t.Context())) // comes after the holder's last words
	time.Sleep(childLease + 10*time.Millisecond)
	if ran, err := f.g.Once(t.Context(), "k", nothing); !ran {
		t.Errorf("a lease after the kill: %v", err)
	}
}

func TestLongHandlerIsNeverJoined(t *testing.T) { onEachStore(t, longHandlerIsNeverJoined) }

func longHandlerIsNeverJoined(t *testing.T, f *fleet) {
	holder := f.spawn("holder")
	holder.hear()
	if _, err := f.g.Once(t.Context(), "k", nothing, dedup.Wait(3*childLease)); !errors.Is(err, dedup.ErrInFlight) {
		t.Fatalf("after three leases: %v", err)
	}
	holder.say("finish")
	parent := func(context.Context) (string, error) { return "parent", nil }
	if result, err := dedup.Do(t.Context(), f.g, "k", parent, dedup.Wait(time.Minute)); result != (dedup.Result[string]{Value: "child", Replayed: true}) {
		t.Errorf("Do = %+v, %v", result, err)
	}
}

func TestFrozenHolderCannotOverwriteItsSuccessor(t *testing.T) {
	onEachStore(t, frozenHolderCannotOverwriteItsSuccessor)
}

func frozenHolderCannotOverwriteItsSuccessor(t *testing.T, f *fleet) {
	holder := f.spawn("holder")
	staleFence, err := strconv.ParseUint(holder.hear(), 10, 64)
	must(t, err)
	f.freeze(holder)
	fence, err := dedup.Do(t.Context(), f.g, "k", dedup.Fence, dedup.Wait(time.Minute))
	if !fence.Ran || fence.Value <= staleFence {
		t.Fatalf("the successor of fence %d has %+v, %v", staleFence, fence, err)
	}

	holder.say("finish")
	must(t, testserver.Signal(holder.cmd.Process, "CONT"))
	if recordErr := holder.hear(); !strings.Contains(recordErr, dedup.ErrLeaseLost.Error()) {
		t.Errorf("the stale holder's RecordErr is %s", recordErr)
	}
	if again, err := dedup.Do(t.Context(), f.g, "k", dedup.Fence); !again.Replayed || again.Value != fence.Value {
		t.Errorf("replay = %+v, %v; want %d", again, err, fence.Value)
	}
}

func TestFrozenHolderCannotChangeItsSuccessorsJournal(t *testing.T) {
	onEachStore(t, frozenHolderCannotChangeItsSuccessorsJournal)
}

func frozenHolderCannotChangeItsSuccessorsJournal(t *testing.T, f *fleet) {
	holder := f.spawn("stepper")
	holder.hear()
	f.freeze(holder)
	attempt := func(name string) {
		t.Helper()
		_, err := f.g.Once(t.Context(), "k", func(ctx context.Context) error {
			got, err := dedup.Step(ctx, "charge", func(_ context.Context, step dedup.StepInfo) (string, error) {
				return fmt.Sprint(name, step.Interrupted), nil
			})
			if got != "successor true" {
				t.Errorf("the step gave %q, %v", got, err)
			}
			return io.EOF
		}, dedup.Resumable(), dedup.Wait(time.Minute))
		if !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
	}
	attempt("successor ")

	holder.say("finish")
	must(t, testserver.Signal(holder.cmd.Process, "CONT"))
	if said := holder.hear(); said != "true" {
		t.Errorf("the stale holder said %q, and not that its lease is lost", said)
	}
	if p, err := dedup.Peek[int](t.Context(), f.g, "k"); len(p.Steps) != 1 {
		t.Errorf("Peek = %+v, %v", p, err)
	}
	attempt("third ")
}
