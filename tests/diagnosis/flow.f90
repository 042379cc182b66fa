! An MPI program in Fortran with a planted fault: flow FAULT BAD_RANK.
program flow
  use mpi
  implicit none
  integer :: rank, bad, step, status, cells(3)
  real(8) :: mine, total
  character(20) :: fault, word
  call MPI_Init(status)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
  call get_command_argument(1, fault)
  call get_command_argument(2, word)
  read (word, *) bad
  do step = 1, 10000000
    mine = step
    if (rank == bad .and. step == 10) then
      open (10, file='struck')
      close (10)
      if (fault == 'bounds') cells(step) = 1
      if (fault == 'file') open (11, file='restart.dat', status='old')
      if (fault == 'stop') stop 'pressure is negative'
      if (fault == 'hang') call await_forcing()
      if (fault == 'broadcast') call MPI_Bcast(mine, 1, MPI_REAL8, 0, MPI_COMM_WORLD, status)
    end if
    call MPI_Allreduce(mine, total, 1, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD, status)
    if (rank == 0) print *, 'step', step, 'residual', total
  end do
  call MPI_Finalize(status)
contains
  subroutine await_forcing()
    call sleep(100000)
  end subroutine
end program
