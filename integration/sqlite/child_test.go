//go:build unix

// These tests run the test binary again as separate processes, which share one file.
package sqlite_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/sqlite"
	"github.com/dedup/dedup/internal/storetest"
)

const (
	childURL = "DEDUP_TEST_CHILD_URL"

	// Nothing expires during a test, so a key has one winner for good.
	lasting = "?lock_ttl=1h&retention=1h&lease=1h&timeout=1m"

	callers = 16
	// keyEvery is the pace of new keys. All processes go by the clock, and so contend for each.
	keyEvery = time.Millisecond
)

var must, errOf = storetest.Must, storetest.ErrOf

func TestMain(m *testing.M) {
	if url := os.Getenv(childURL); url != "" {
		fmt.Fprintln(os.Stderr, keepCalling(url))
		os.Exit(1)
	}
	storetest.Main(m)
}

// keepCalling calls on new keys and old ones as fast as it can, until a call fails or the process is killed.
func keepCalling(url string) error {
	g, err := dedup.Open(context.Background(), url)
	if err != nil {
		return err
	}
	failed := make(chan error)
	for range callers {
		go func() {
			for {
				number := time.Now().UnixNano() / int64(keyEvery)
				if mathrand.IntN(4) == 0 {
					number -= mathrand.Int64N(2000)
				}
				if err := callOn(g, strconv.FormatInt(number, 10)); err != nil {
					failed <- err
				}
			}
		}()
	}
	return <-failed
}

// callOn prints a line for each win, each run, and each result that the store has confirmed.
func callOn(g *dedup.Guard, key string) error {
	ctx := context.Background()
	_, err := g.Acquire(ctx, key)
	if err == nil {
		fmt.Println("locked", key)
	} else if !errors.Is(err, dedup.ErrDuplicate) {
		return err
	}

	result, err := dedup.Do(ctx, g, key, func(context.Context) (string, error) {
		fmt.Println("ran", key)
		return rand.Text() + strings.Repeat(" ", mathrand.IntN(3000)), nil // often more than a page
	})
	if errors.Is(err, dedup.ErrInFlight) {
		return nil
	}
	if err := errors.Join(err, result.RecordErr); err != nil {
		return err
	}
	fmt.Println("result", key, result.Value[:26])
	return nil
}

// A child is a process in keepCalling.
type child struct {
	*exec.Cmd
	working chan struct{} // closed at its first line
	ended   chan struct{} // closed after its last
}

// spawn starts a child, which is killed when the test ends, and has hear called for each of its lines.
func spawn(t *testing.T, url string, hear func(line string)) *child {
	c := &child{exec.Command(os.Args[0]), make(chan struct{}), make(chan struct{})}
	c.Env, c.Stderr = append(os.Environ(), childURL+"="+url, "GORACE=halt_on_error=1"), os.Stderr
	out, err := c.StdoutPipe()
	must(t, errors.Join(err, c.Start()))
	isWorking := sync.OnceFunc(func() { close(c.working) })
	go func() {
		defer close(c.ended)
		defer isWorking()
		for lines := bufio.NewScanner(out); lines.Scan(); isWorking() {
			hear(lines.Text())
		}
		_ = c.Wait() // the state tells
		if c.ProcessState.Exited() {
			t.Error("a process has failed by itself")
		}
	}()
	t.Cleanup(c.kill)
	return c
}

func (c *child) kill() {
	_ = c.Process.Kill() // it may be dead
	<-c.ended
}
