package brokertest

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"
)

// A crew is some consumer processes, of which one is killed and replaced now and then.
type crew struct {
	t             *testing.T
	errand        errand
	size          int
	killerStrikes int // how many processes the killer ends, if the errand has one

	mu            sync.Mutex
	runs          map[string][]*run // by id
	killed        int
	hasDeadLetter bool
}

// A run is a message's effect, and what the process has said of it since.
type run struct {
	line
	by                 *child
	recorded, reported bool
}

type child struct {
	killed   bool
	reported int // keys of batches that it could not record
}

func (c *crew) start() (stop func()) {
	return Background(c.t, func(ctx context.Context) error {
		errs := make([]error, c.size)
		var members sync.WaitGroup
		for i := range errs {
			members.Go(func() { errs[i] = c.keepRunning(ctx.Done()) })
		}
		members.Wait()
		return errors.Join(errs...)
	})
}

// keepRunning runs one process after another until stop is closed.
func (c *crew) keepRunning(stop <-chan struct{}) error {
	for me := (&child{killed: true}); me.killed; {
		me = &child{}
		errand, err := json.Marshal(c.nextErrand())
		cmd := exec.Command(os.Args[0])
		cmd.Env, cmd.Stderr = append(os.Environ(), errandVariable+"="+string(errand)), os.Stderr
		input, inErr := cmd.StdinPipe()
		output, outErr := cmd.StdoutPipe()
		if err := errors.Join(err, inErr, outErr, cmd.Start()); err != nil {
			return err
		}
		go func() {
			<-stop
			_ = input.Close()
		}()
		for lines := bufio.NewScanner(output); lines.Scan(); {
			var l line
			if err := json.Unmarshal(lines.Bytes(), &l); err != nil {
				c.t.Errorf("a consumer printed %q", lines.Text())
			} else if c.note(me, l) {
				_ = cmd.Process.Kill() // Wait tells
			}
		}
		if err := cmd.Wait(); (err != nil) != me.killed {
			return fmt.Errorf("a consumer ended with %w; killed: %v", err, me.killed)
		}
	}
	return nil
}

func (c *crew) nextErrand() errand {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.errand
	e.KillerStrikes = c.killed < c.killerStrikes
	return e
}

// note reports whether to kill the process. Kills are spread over the messages, and come in the middle of a run.
func (c *crew) note(by *child, l line) (kill bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.Event == metKiller {
		by.killed = true
		c.killed++
		return true
	}
	c.hasDeadLetter = c.hasDeadLetter || l.Event == deadLetter
	if l.Event == reported && c.errand.Batches {
		by.reported++
	}
	if l.Event != hadEffect {
		for _, r := range slices.Backward(c.runs[l.ID]) {
			if r.by == by {
				r.recorded, r.reported = l.Event == recorded, l.Event == reported
				break
			}
		}
		return false
	}
	c.runs[l.ID] = append(c.runs[l.ID], &run{line: l, by: by})
	if by.killed || c.errand.HasKiller || c.killed == *kills || len(c.runs) < (c.killed+1)*messages/(*kills+2) {
		return false
	}
	by.killed, c.killed = true, c.killed+1
	return true
}
