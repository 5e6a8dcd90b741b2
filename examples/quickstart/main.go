// Quickstart fires 50 concurrent duplicates at a sign-up, a form and a payment,
// and counts how many of each take effect. It uses the store in DEDUP_URL, or memory.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup"
)

const duplicates = 50

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("DEDUP_URL"), "memory://"), os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "quickstart:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, url string, out io.Writer) error {
	guard, err := dedup.Open(ctx, url)
	if err != nil {
		return err
	}
	defer guard.Close()

	user := rand.Text() // a real store remembers the last run's user
	return errors.Join(signUp(ctx, guard, user, out), submitForm(ctx, guard, user, out), pay(ctx, guard, user, out))
}

// signUp uses a lock: the first request in the window goes through.
func signUp(ctx context.Context, guard *dedup.Guard, user string, out io.Writer) error {
	return fire(out, "sign-up (lock)", "refused", func(effect func()) error {
		_, err := guard.Acquire(ctx, dedup.Key("sign-up", user), dedup.TTL(time.Minute))
		if errors.Is(err, dedup.ErrDuplicate) {
			return nil
		}
		if err == nil {
			effect()
		}
		return err
	})
}

// submitForm uses a token, which the form got when it was rendered.
func submitForm(ctx context.Context, guard *dedup.Guard, user string, out io.Writer) error {
	subject := dedup.Key(user, "address-form")
	token, err := guard.Issue(ctx, subject)
	if err != nil {
		return err
	}
	return fire(out, "form (token)", "refused", func(effect func()) error {
		err := guard.Consume(ctx, subject, token)
		if errors.Is(err, dedup.ErrDuplicate) {
			return nil
		}
		if err == nil {
			effect()
		}
		return err
	})
}

// pay uses Do: the duplicates wait for the first request, and get its receipt.
func pay(ctx context.Context, guard *dedup.Guard, user string, out io.Writer) error {
	return fire(out, "payment (Do)", "got the first receipt", func(effect func()) error {
		_, err := dedup.Do(ctx, guard, dedup.Key("pay", user, "order-1"), func(context.Context) (string, error) {
			effect()
			time.Sleep(50 * time.Millisecond) // the payment provider
			return "receipt-" + rand.Text(), nil
		}, dedup.Wait(30*time.Second), dedup.Retention(time.Minute))
		return err
	})
}

// fire sends the duplicates all at once, and fails unless exactly one had its effect.
func fire(out io.Writer, name, others string, request func(effect func()) error) error {
	var (
		effects atomic.Int64
		errs    = make([]error, duplicates)
		start   = make(chan struct{})
		wg      sync.WaitGroup
	)
	for i := range duplicates {
		wg.Go(func() {
			<-start
			errs[i] = request(func() { effects.Add(1) })
		})
	}
	close(start)
	wg.Wait()
	if err := cmp.Or(errs...); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	ran := effects.Load()
	fmt.Fprintf(out, "%-15s %d requests: %d ran, %d %s\n", name, duplicates, ran, duplicates-ran, others)
	if ran != 1 {
		return fmt.Errorf("%s ran %d times", name, ran)
	}
	return nil
}
