package conformance_test

import (
	"context"
	"fmt"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/conformance"
)

// In a test, pass the same Config to [conformance.Run].
func ExampleCheck() {
	storage := memory.New(memory.Options{})
	defer storage.Close()

	err := conformance.Check(context.Background(), conformance.Config{
		Open: func(context.Context) (backend.Store, error) { return storage.Share(), nil },
	})
	fmt.Println("failures:", err)
	// Output: failures: <nil>
}
