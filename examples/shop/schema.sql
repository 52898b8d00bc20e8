CREATE TABLE IF NOT EXISTS products (
    id    INT UNSIGNED PRIMARY KEY,
    stock INT UNSIGNED NOT NULL,
    -- Tokens below this one may no longer write.
    fence BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS orders (
    id      BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY,
    product INT UNSIGNED NOT NULL
) ENGINE = InnoDB;

INSERT IGNORE INTO products (id, stock) VALUES (1, 1000);
