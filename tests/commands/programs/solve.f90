! Forms a positive definite matrix, and solves a system with it. Usage: solve SEED
program solve
  implicit none
  integer, parameter :: n = 384, columns = 128
  double precision, allocatable :: a(:, :), g(:, :), b(:, :)
  integer :: i, info, count
  integer(8) :: ticks
  character(16) :: argument

  call get_command_argument(1, argument)
  read (argument, *) info
  call random_seed(size=count)
  call random_seed(put=[(info * 1000 + i, i=1, count)])
  allocate (a(n, n), g(n, n), b(n, columns))
  call random_number(a)
  call random_number(b)
  a = a - 0.5d0

  call dgemm('T', 'N', n, n, n, 1d0 / n, a, n, a, n, 0d0, g, n)
  do i = 1, n
    g(i, i) = g(i, i) + 1
  end do
  call dposv('L', n, columns, g, n, b, n, info)

  call system_clock(ticks)
  print *, 'Solver v1.2.3, float64; info =', info
  print *, 'elapsed', mod(ticks, 1000003_8) * 1d-6
  print '(A, I4, D22.14)', ('x', i, b(i, 1), i=1, n)
end program
