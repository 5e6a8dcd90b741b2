package sqlite_test

import (
	"context"
	"fmt"
	"log"
	"net/url"
	"os"
	"path/filepath"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/sqlite"
)

func Example() {
	folder, err := os.MkdirTemp("", "shop")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)
	storeURL := "sqlite://" + url.PathEscape(filepath.Join(folder, "dedup.db"))

	// Each Guard stands for one run of a program.
	for range 2 {
		guard, err := dedup.Open(context.Background(), storeURL)
		if err != nil {
			log.Print(err)
			return
		}
		fmt.Println(guard.Once(context.Background(), "welcome-mail-ann", func(context.Context) error { return nil }))
		guard.Close()
	}
	// Output:
	// true <nil>
	// false <nil>
}
